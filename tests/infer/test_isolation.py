import pyro
import pytest
import torch

from plantppl.infer.isolation import isolate_pyro_state


def test_isolation_restores_store_settings_and_generator():
    pyro.clear_param_store()
    pyro.param("outer", torch.ones(()))
    rng_state = torch.get_rng_state()
    settings = pyro.settings.get()
    with pytest.raises(ZeroDivisionError), isolate_pyro_state(5):
        assert not list(pyro.get_param_store())
        pyro.param("inner", torch.randn(()))
        raise ZeroDivisionError
    assert list(pyro.get_param_store()) == ["outer"]
    assert torch.get_rng_state().equal(rng_state) and pyro.settings.get() == settings
    pyro.clear_param_store()
