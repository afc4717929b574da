import pytest

import accelc
from generative_models import compiled, decoder, greedy, some_tokens


@pytest.mark.parametrize("engine", ["ort", "tvm"])
def test_a_decoder_keeps_its_cache_on_the_device(target, engine, look_for, tmp_path):
    if target == "cpu" or all(route.engine != engine for route in look_for(target).working):
        pytest.skip("The generators' own tests have the CPU, and not every GPU has both engines.")
    model, prompt = decoder(num_hidden_layers=1), some_tokens(140)
    with accelc.load_generator(compiled(model, tmp_path, target, engine), target) as generator:
        assert generator.engine == engine
        assert generator.generate(prompt, max_tokens=20).tokens == greedy(model, prompt, 20)
        assert generator.generate(prompt[:70], max_tokens=5).tokens == greedy(model, prompt[:70], 5)
