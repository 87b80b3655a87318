"""Constraints beyond the manifold, by an augmented Lagrangian around any smooth method."""
