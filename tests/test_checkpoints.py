import contextlib
import functools
import os
import pathlib
import random
import subprocess
import sys

import pytest
import torch
from support import F64, Cylinder, close, every_stepper, leaves, noise, over, same

import manopt
from manopt import Adam, Euclidean, Product, Sphere, Stiefel, _atomic

FIXTURES = pathlib.Path(__file__).parent / "fixtures"


@pytest.fixture
def saved(tmp_path):
    stepper = Adam(Stiefel(40, 10))
    x = stepper.manifold.random_point()
    run = (stepper, *stepper.step(0.1, x, noise(x)))
    manopt.save(tmp_path / "run.pt", *run)
    return tmp_path / "run.pt", run


@every_stepper
@over([Stiefel(5, 2), Cylinder(), Product({"b": Sphere(3), "a": Product((Euclidean(),))})])
@pytest.mark.parametrize("kind", [F64, torch.bfloat16])
def test_resuming_from_a_file_is_bit_for_bit(make, manifold, kind, device, tmp_path):
    stepper, x = make(manifold), manifold.random_point(dtype=kind, device=device)
    grad = noise(x)
    manopt.save(tmp_path / "run.pt", stepper, *stepper.many_steps(0.1, 3, lambda x: grad, x))
    loaded, *half = manopt.load(tmp_path / "run.pt", device=device)
    assert loaded == stepper
    same(
        loaded.many_steps(0.1, 3, lambda x: grad, *half),
        stepper.many_steps(0.1, 6, lambda x: grad, x),
    )


def test_no_state_and_another_device(saved):
    path, (stepper, x, _) = saved
    assert all(a.is_meta for a in leaves(manopt.load(path, "meta")[1:]))
    manopt.save(str(path), stepper, x, None)
    same(manopt.load(str(path))[1:], (x, None))


def test_format_version_1_still_opens():
    # Written after one step at rate 0.5 from ([1, 0], [1]) with the gradient ([0, 2], [3]).
    stepper, x, state = manopt.load(FIXTURES / "checkpoint_v1.pt")
    assert stepper == Adam(Product({"u": Sphere(2), "s": Euclidean(1)}), amsgrad=True)
    close(x["u"], torch.tensor([1, -0.5], dtype=F64) / 1.25**0.5, 1e-8)
    close(state["s.first_moment"], torch.tensor([0.3], dtype=F64))
    assert stepper.step(0.5, x, noise(x), state)[1]["step"] == 2


def test_a_truncated_or_damaged_file(saved):
    path, (_, x, _) = saved
    whole = path.read_bytes()
    flipped = bytearray(whole)
    flipped[whole.index(x.numpy().tobytes()[:16])] ^= 1
    for content in (b"", b"x,y\n1,2\n", whole[:10], whole[: len(whole) // 2], whole[:-1], flipped):
        path.write_bytes(content)
        with pytest.raises(ValueError, match="run.pt is not a manopt checkpoint, or it is trunc"):
            manopt.load(path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda c: c["x"][0], "not a manopt checkpoint"),
        (lambda c: {"weight": c["x"][0]}, "not a manopt checkpoint"),
        (lambda c: {**c, "version": 2}, "version 2, newer.*upgrade"),
        (lambda c: {**c, "version": "one"}, "no format version 'one'"),
        (lambda c: {k: v for k, v in c.items() if k != "state"}, "no entry 'state'"),
        (lambda c: {**c, "x": []}, "0 parts"),
        (lambda c: {**c, "x": [c["x"][0][None]]}, "another shape"),
        (lambda c: {**c, "stepper": c["stepper"].replace("Stiefel", "mine.Torus")}, "mine.Torus"),
    ],
)
def test_a_foreign_newer_or_inconsistent_file(saved, change, message):
    path, _ = saved
    torch.save(change(torch.load(path)), path)
    with pytest.raises(ValueError, match=message):
        manopt.load(path)


def test_loading_runs_no_code(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"format": "manopt.checkpoint", "x": MakesAFolder()}, tmp_path / "run.pt")
    with pytest.raises(ValueError, match="not a manopt checkpoint"):
        manopt.load(tmp_path / "run.pt")
    assert not (tmp_path / "ran").exists()


def test_a_failed_save_leaves_the_old_file_whole(saved):
    resource = pytest.importorskip("resource")
    path, (stepper, x, state) = saved
    before = path.read_bytes()
    with pytest.raises(ValueError, match="another stepper"):
        manopt.save(path, manopt.Momentum(stepper.manifold), x, state)
    # Past this limit the system fails a write as it does on a full disk.
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    for room in [0, len(before) - 1, *random.Random(0).sample(range(len(before)), 20)]:
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
        try:
            with pytest.raises(OSError, match="too large"):
                manopt.save(path, stepper, -x, state)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert path.read_bytes() == before
        assert list(path.parent.iterdir()) == [path]


# Writes a file, but waits for a line of input before the given call. It imports no torch.
PAUSED_WRITER = """
import os, pathlib, runpy, sys
_, source, target, call = sys.argv
original = getattr(os, call)
setattr(os, call, lambda *a: (print(flush=True), input(), original(*a)))
runpy.run_path(source)["write_atomically"](pathlib.Path(target), b"theirs")
"""


@contextlib.contextmanager
def paused_writer(target, call):
    command = [sys.executable, "-IS", "-c", PAUSED_WRITER, _atomic.__file__, target, call]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline()
        yield process


@pytest.mark.parametrize("name", ["run.pt", "other.pt"])
@pytest.mark.parametrize("call", ["fsync", "replace"])
def test_a_save_removes_what_killed_ones_left_and_nothing_else(saved, name, call):
    path, run = saved
    folder, before = path.parent, path.read_bytes()
    (folder / ".manopt-notes.tmp").touch()
    (folder / f".manopt-{'0' * 32}.tmp.bak").touch()
    (folder / f".manopt-{'1' * 32}.tmp").symlink_to(path)
    (folder / f".manopt-{'2' * 32}.tmp").mkdir()
    kept = set(folder.iterdir())
    for _ in range(2):
        with paused_writer(folder / name, call) as process:
            process.kill()
    assert set(folder.iterdir()) > kept
    assert path.read_bytes() == before
    manopt.save(path, *run)
    assert set(folder.iterdir()) == kept


@pytest.mark.parametrize("name", ["run.pt", "other.pt"])
@pytest.mark.parametrize("call", ["fsync", "replace"])
def test_a_save_lets_a_concurrent_one_finish(saved, name, call):
    path, run = saved
    target = path.with_name(name)
    with paused_writer(target, call) as process:
        manopt.save(path, *run)
        pauses, _ = process.communicate(b"\n\n")
    assert process.returncode == 0
    assert target.read_bytes() == b"theirs"
    assert set(path.parent.iterdir()) == {path, target}
    # A draft is locked until it is closed, and is written again only if it is removed after that.
    assert bool(pauses) == (call == "replace")


def test_saving_keeps_links_and_permissions(saved):
    path, (stepper, x, state) = saved
    path.chmod(0o640)
    (link := path.with_name("latest.pt")).symlink_to(path)
    manopt.save(link, stepper, -x, state)
    same(manopt.load(path)[1], -x)
    assert path.stat().st_mode & 0o777 == 0o640


def test_missing_files_and_folders(saved):
    path, run = saved
    with pytest.raises(FileNotFoundError, match="no folder"):
        manopt.save(path.parent / "absent" / "run.pt", *run)
    with pytest.raises(FileNotFoundError, match="absent.pt"):
        manopt.load(path.parent / "absent.pt")


def test_no_flipped_bit_in_the_archives_directory_changes_what_loads(tmp_path):
    path, x = tmp_path / "run.pt", Sphere(3).random_point()
    manopt.save(path, manopt.GradientDescent(Sphere(3)), x, None)
    whole, refused = path.read_bytes(), 0
    record = whole.rindex(b"PK\x01\x02", 0, whole.rindex(b"/data/0"))
    for bit in range(8 * 46):
        flipped = bytearray(whole)
        flipped[record + bit // 8] ^= 1 << bit % 8
        path.write_bytes(flipped)
        try:
            same(manopt.load(path)[1], x)
        except ValueError:
            refused += 1
        else:
            assert divmod(bit, 8) != (38, 4)
    assert refused > 100


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x, state: (x * torch.nan, state), "x must be finite"),
        (lambda x, state: (1.1 * x, state), "x is not on Stiefel"),
        (lambda x, state: (x, state | {"step": -state["step"]}), "not negative, got -1"),
        (lambda x, state: (x, state | {"first_moment": x / 0}), "first_moment.. must be finite"),
    ],
)
def test_a_run_that_could_not_go_on_is_neither_saved_nor_loaded(saved, change, message):
    path, (stepper, *run) = saved
    x, state = change(*run)
    with pytest.raises(ValueError, match=message):
        manopt.save(path, stepper, x, state)
    torch.save(torch.load(path) | {"x": [x], "state": state}, path)
    with pytest.raises(ValueError, match=message):
        manopt.load(path)


def test_a_factor_whose_rank_has_dropped_is_saved_and_steps_on(tmp_path):
    stepper = manopt.GradientDescent(manopt.PSDFixedRank(2, 2))
    x, state = stepper.step(1.0, torch.eye(2), torch.diag(torch.tensor([0.0, 1])))
    manopt.save(tmp_path / "run.pt", stepper, *stepper.step(0.5, x, x, state))
    close(manopt.load(tmp_path / "run.pt")[1], torch.diag(torch.tensor([0.5, 0])), 1e-6)


DEEP = functools.reduce(lambda inner, _: [inner], range(3000), [])


def nested(depth):
    config = Sphere(2).to_config()
    for _ in range(depth):
        config = {"type": "Product", "factors": [config], "names": None}
    return config


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"type": "Product", "factors": [nested(0)] * 2, "names": ["a", "a"]}, "must differ"),
        (nested(400), "128 levels deep"),
        ({"type": "Sphere", "n": {"type": "Matrix", "real": DEEP}}, "recursion"),
        ({"type": "Sphere", "n": 2, "radius": 10**400}, "too large"),
        ({"type": "Sphere", "n": [0.5] * 10**6}, "200,000 entries"),
        ({"type": "Sphere", "n": [0.5] * 10**4}, "n must be an integer"),
        ({"type": "x" * 10**6}, "config names the type"),
        ([0.5] * 10**4, "must be a dict"),
        ({"type": "Sphere", "n": {"type": "Matrix", "real": [[0.5] * 10**4]}}, "an integer"),
        ({"type": "Sphere", "n": 2, "subspace": {"type": "Matrix", "real": [10**400]}}, "large"),
        (
            {
                **Stiefel(2, 1).to_config(),
                "B": {"type": "SparseMatrix", "shape": [10**12] * 2, "real": [1.0]},
            },
            "cannot be definite",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_config_out_of_bounds_gets_a_short_refusal(config, message):
    with pytest.raises(ValueError, match=message) as caught:
        manopt.Manifold.from_config(config)
    assert len(str(caught.value)) <= 400


def test_the_bounds_spare_matrices_and_bind_writing_too():
    manifold = Sphere(300_000, subspace=torch.ones(300_000))
    assert manopt.Manifold.from_config(manifold.to_config()) == manifold
    deep = manopt.Manifold.from_config(nested(60))
    with pytest.raises(ValueError, match="levels deep"):
        Product([Product([Product([Product([Product([deep])])])])]).to_config()
    with pytest.raises(ValueError, match="radius must be finite"):
        Sphere(2, radius=10**400)
