"""Data as people have it: each form works, or gets an error that names the cause."""

import numpy as np
import pandas as pd
import pytest
import torch

import manopt

SPHERE, LOW_RANK = manopt.Sphere(3), manopt.FixedRank(3, 3, 2)
EYE, POLE, VECTOR = np.eye(3), np.array([0.0, 1, 0]), np.array([1.0, 2, 2])
MATRIX = np.array([[4.0, 1, 0], [1, 3, 0], [0, 0, 2]])


def table(a):
    return pd.DataFrame(a) if a.ndim == 2 else pd.Series(a)


def first_entry(a):
    return np.arange(a.size).reshape(a.shape) == 0


FORMS = {
    "read-only": lambda a: np.broadcast_to(a, a.shape),
    "fortran": np.asfortranarray,
    "negative strides": lambda a: a[::-1].copy()[::-1],
    "swapped bytes": lambda a: a.astype(">f8"),
    "np.matrix": lambda a: a.view(np.matrix) if a.ndim == 2 else a,
    "nothing masked": lambda a: np.ma.array(a, mask=False),
    "integers": lambda a: a.astype(np.uint8),
    "list": lambda a: a.tolist(),
    "pandas": table,
    "Float64": lambda a: table(a).astype("Float64"),
    "Int64": lambda a: table(a).astype("Int64"),
    "objects": lambda a: table(a).astype(object),
}

# Each passes one of its arguments through the form `f`.
CALLS = {
    "project": lambda f: SPHERE.project(f(VECTOR)),
    "dist": lambda f: manopt.SPD(3).dist(torch.tensor(EYE), f(MATRIX)),
    "points": lambda f: SPHERE.frechet_mean(f(EYE)),
    "weights": lambda f: SPHERE.frechet_mean(EYE, f(VECTOR)),
    "B": lambda f: manopt.Stiefel(3, 2, B=f(MATRIX)).project(EYE[:, :2]),
    "subspace": lambda f: manopt.Sphere(3, subspace=f(MATRIX[:, :2])).project(VECTOR),
    "from_dense": lambda f: LOW_RANK.from_dense(f(MATRIX)),
    "from_factors": lambda f: LOW_RANK.from_factors(f(MATRIX[:, :2]), EYE[:, :2]),
    "step": lambda f: manopt.Adam(SPHERE).step(0.1, f(POLE), VECTOR)[0],
    "many_steps": lambda f: manopt.Adam(SPHERE).many_steps(0.1, 2, lambda x: f(VECTOR), POLE)[0],
    "x0": lambda f: manopt.minimize(lambda x: x[0], SPHERE, f(POLE)).x,
    "grad": lambda f: (
        manopt.minimize(lambda x: x.numpy() @ VECTOR, SPHERE, POLE, grad=lambda x: f(VECTOR)).x
    ),
    "Recorder": lambda f: manopt.Recorder(lambda x: x[1], SPHERE, f(POLE)).history.cost,
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("call", CALLS)
def test_every_form_gives_the_result_of_a_tensor(call, form):
    expected = CALLS[call](torch.tensor)
    torch.testing.assert_close(CALLS[call](FORMS[form]), expected, rtol=0, atol=1e-12)


@pytest.mark.parametrize("call", CALLS)
def test_the_data_under_a_mask_is_never_used(call):
    with pytest.raises(ValueError, match="has masked entries"):
        CALLS[call](lambda a: np.ma.array(a, mask=first_entry(a)))


def test_a_mask_is_seen_inside_a_list_and_in_a_cost():
    with pytest.raises(ValueError, match="points has masked entries"):
        SPHERE.frechet_mean([POLE, np.ma.array(POLE, mask=[True, False, False])])
    with pytest.raises(ValueError, match=r"cost\(x\) has masked entries"):
        manopt.minimize(lambda x: np.ma.masked, SPHERE, POLE, grad=lambda x: VECTOR)


@pytest.mark.parametrize("call", CALLS)
def test_text_is_not_read_as_numbers(call):
    with pytest.raises(TypeError, match="an entry of type str"):
        CALLS[call](lambda a: table(a).astype(str))


def test_a_missing_value_is_named_with_its_place():
    frame = pd.DataFrame(MATRIX).astype("Float64")
    frame.iloc[1, 2] = pd.NA
    with pytest.raises(TypeError, match=r"DataFrame with a missing value at \[1, 2\]"):
        SPHERE.project(frame)
    with pytest.raises(TypeError, match=r"list with a missing value at \[1\]"):
        SPHERE.project([1, None, 2])


def test_complex_objects_need_a_complex_manifold():
    entries = np.array([1j, 0, 0], dtype=object)
    assert manopt.Sphere(3, field="complex").project(entries).tolist() == [1j, 0, 0]
    with pytest.raises(TypeError, match="real numbers.*an entry of type complex"):
        SPHERE.project(entries)


def test_a_ragged_option_is_named():
    with pytest.raises(TypeError, match="subspace must be a tensor, array or list"):
        manopt.Sphere(3, subspace=[[1, 2], [1]])


def test_an_integer_tensor_is_refused():
    with pytest.raises(TypeError, match="floating-point dtype, got torch.int64"):
        SPHERE.project(torch.tensor([1, 2, 2]))


def test_a_tensor_decides_the_width_or_else_the_first_argument():
    single = POLE.astype(np.float32)
    assert SPHERE.to_tangent(single, torch.tensor(VECTOR)).dtype == torch.float64
    assert SPHERE.to_tangent(single, VECTOR).dtype == torch.float32
    assert SPHERE.to_tangent(POLE, single).dtype == torch.float64


@pytest.mark.parametrize("rate", [np.float16(1), np.float32(1), np.int64(1), np.array(1.0)])
def test_a_rate_may_be_a_numpy_scalar(rate):
    stepper = manopt.Adam(SPHERE)
    assert torch.equal(stepper.step(rate, POLE, VECTOR)[0], stepper.step(1.0, POLE, VECTOR)[0])
