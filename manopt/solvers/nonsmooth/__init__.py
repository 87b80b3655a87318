"""Methods for costs with kinks: in a penalty that has a prox, or anywhere."""
