"""`vllm serve --load-format xipc`, with the real vLLM. `make engines` builds it and runs this."""

import subprocess
import sys

import xipc
from servers import RESIDENT, TRANSFER, Vllm, check_runs, save_tiny_model, tiny_model
from xipc.cli.survey import survey
from xipc.contract.probes import eventually

READS = "Loading safetensors checkpoint"


def files_of(engine):
    """For each rank, the shared files that its parameters lie in."""
    return [set(worker["files"]) for worker in engine.probe()]


def names():
    return [each for process in survey().processes for each in process.exports if not each.revoked]


def test_three_engines_in_turn_run_on_the_first_ones_memory(start, tiny):
    first = start(Vllm, tiny, *RESIDENT).ready()
    check_runs(first, tiny_model(0))
    outputs, files = first.next_token(), files_of(first)
    assert READS in first.log() and files[0] and 0 not in files[0]
    second = start(Vllm, tiny, *RESIDENT).ready()
    first.kill()
    third = start(Vllm, tiny, *RESIDENT).ready()
    assert (second.next_token(), files_of(second)) == (outputs, files)
    second.kill()
    assert (third.next_token(), files_of(third)) == (outputs, files)
    assert READS not in second.log() + third.log()
    third.kill()
    assert not survey().processes


def test_two_ranks_restart_from_xipc_keep_and_an_update_changes_nobody_else(start, tiny):
    flags = *RESIDENT, *TRANSFER, "--tensor-parallel-size", "2"
    with subprocess.Popen([sys.executable, "-m", "xipc", "keep", "vllm/*"]) as keeper:
        try:
            first = start(Vllm, tiny, *flags).ready()
            files = files_of(first)
            assert files[0].isdisjoint(files[1])
            first.kill()
            second, third = start(Vllm, tiny, *flags), start(Vllm, tiny, *flags)
            assert files_of(second.ready()) == files_of(third.ready()) == files
            assert READS not in second.log() + third.log()
            addresses = [each["addresses"] for each in second.probe()]
            xipc.integrations.vllm.push(trained := tiny_model(1), second.url)
            check_runs(second, trained)
            check_runs(third, tiny_model(0))
            assert [each["addresses"] for each in second.probe()] == addresses
            assert (files_of(second), files_of(third)) == ([{0}, {0}], files)
            third.kill()
        finally:
            keeper.kill()
    eventually(lambda: not names(), "the old weights to be freed")
    check_runs(second, trained)


def test_other_weights_are_never_attached_and_vllms_own_reload_changes_nobody_else(start, tiny):
    first = start(Vllm, tiny, *RESIDENT).ready()
    twin = start(Vllm, tiny, *RESIDENT).ready()
    save_tiny_model(tiny, seed=1)  # the same names and shapes, in the same place
    later = start(Vllm, tiny, *RESIDENT, "--hf-overrides", '{"rms_norm_eps": 1.1e-6}').ready()
    [why] = [line for line in later.log().splitlines() if "xipc: not using" in line]
    assert "checkpoint is" in why and "config is" in why
    check_runs(later, tiny_model(1))
    addresses = twin.probe()[0]["addresses"]
    twin.http.post("collective_rpc", method="reload_weights")
    check_runs(twin, tiny_model(1))
    check_runs(first, tiny_model(0))
    assert twin.probe()[0]["addresses"] == addresses


def test_whatever_changes_the_weights_changes_their_name(tiny, tmp_path, monkeypatch):
    import vllm
    from vllm.engine.arg_utils import EngineArgs

    from xipc.integrations.vllm import identity

    def identity_with(model=tiny, quantization=None, **options):
        options = {"dtype": "float32", "max_model_len": 128} | options
        config = EngineArgs(model, **options).create_engine_config()
        config.model_config.quantization = quantization  # none runs on this CPU
        return identity.identity_of(config, config.model_config)

    ours = identity_with()
    assert identity_with(max_num_seqs=3) == ours
    others = {
        "model": identity_with(save_tiny_model(tmp_path / "tuned", seed=1)),
        "revision": identity_with(revision="other"),
        "dtype": identity_with(dtype="bfloat16"),
        "quantization": identity_with(quantization="fp8"),
        "tp_size": identity_with(tensor_parallel_size=2),
    }
    with monkeypatch.context() as changed:
        changed.setenv("VLLM_PP_LAYER_PARTITION", "2")
        others["pp_layers"] = identity_with()
    monkeypatch.setattr(vllm.version, "__version__", "0.37.0")
    for field, theirs in (others | {"vllm_version": identity_with()}).items():
        assert identity.name_of(theirs, "gpu") != identity.name_of(ours, "gpu")
        assert f"{field} is" in identity.differences(ours, theirs)
