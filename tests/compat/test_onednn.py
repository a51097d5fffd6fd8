import pytest
import torch

from hfgpt2.compat import onednn


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="PyTorch has no oneDNN here")
def test_the_private_operators_are_where_they_were_and_still_the_only_way_in_for_fp32(capfd):
    inputs, weight, bias = torch.randn(64, 96), torch.randn(80, 96), torch.randn(80)
    assert onednn.is_available()
    assert {type(onednn.multiplies(dtype)) for dtype in (torch.bfloat16, torch.float16)} == {bool}
    with torch.backends.mkldnn.verbose(torch.backends.mkldnn.VERBOSE_ON):
        expected = torch.nn.functional.linear(inputs, weight, bias)
        public = capfd.readouterr().out
        actual = onednn.linear(inputs, weight, bias)
        private = capfd.readouterr().out
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
    assert "exec,cpu" in private
    # On ARM, PyTorch has no MKL and always takes this route.
    assert "exec,cpu" not in public or not torch.backends.mkl.is_available()
