import pytest
from numpy.testing import assert_equal

from deuteron.models import generate, gpt2, llama
from tests.support.gpt2 import write_gpt2
from tests.support.llama import write_llama


@pytest.mark.parametrize(("family", "write"), [(gpt2, write_gpt2), (llama, write_llama)])
def test_a_gpu_writes_what_a_cpu_does(tmp_path, family, write):
    def texts(backend):
        (model := family(tmp_path, 2)).setup(1, backend=backend)
        return generate(model, [[3, 1, 4], [9]], 3, temperature=2, stop_tokens=(), seed=0)

    write(tmp_path)
    assert_equal(texts("cudnn"), texts("numpy"))
