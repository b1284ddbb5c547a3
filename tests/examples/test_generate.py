import subprocess

import numpy as np
import torch
import transformers

from examples import generate
from examples.engine import Engine
from serveops.reference.gumbel_max import derive_row_seeds
from tests.support.snippets import ROOT, read_documented_command


def generate_with_transformers(prompts, max_tokens):
    """Runs one prompt at a time, so that padding cannot affect the result."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(generate.MODEL)
    model = transformers.AutoModelForCausalLM.from_pretrained(generate.MODEL, dtype=torch.float32)
    for prompt in prompts:
        inputs = tokenizer.apply_chat_template(
            [{"role": "user", "content": prompt}], add_generation_prompt=True, return_tensors="pt"
        )
        output = model.generate(**inputs, max_new_tokens=max_tokens, do_sample=False)
        reply = output[0, inputs["input_ids"].shape[1] :]
        yield tokenizer.decode(reply, skip_special_tokens=True), len(reply)


def test_generate_matches_transformers_when_greedy():
    texts, lengths = zip(*generate_with_transformers(generate.PROMPTS, 32), strict=True)
    assert min(lengths) < max(lengths) == 32, "the replies must have different lengths"
    assert generate.main(["--max-tokens=32"]) == list(texts)
    assert generate.main(["--max-tokens=32", "--quantize-lm-head"]) == list(texts)
    assert generate.main(["--max-tokens=32", "--slots=2", "--chunk=23", "--drafts=2"]) == list(
        texts
    )


def test_generate_output_is_independent_of_drafts_chunks_and_batch():
    prompt = "Repeat this three times: the quick brown fox jumps."
    flags = ["--max-tokens=20", "--temperature=0.8", "--top-p=0.95"]
    second_seed = derive_row_seeds(5, np.arange(2))[1]
    (unbatched_reply,) = generate.main([prompt, f"--seed={second_seed}", *flags])
    batched_replies = generate.main(["Hi!", prompt, "--seed=5", "--chunk=17", "--drafts=3", *flags])
    assert batched_replies[1] == unbatched_reply


def test_generate_with_draft_model_gives_same_text_in_fewer_steps(monkeypatch):
    steps, run_step = [], Engine.run_step
    monkeypatch.setattr(Engine, "run_step", lambda engine: steps.append(run_step(engine)))
    flags = ["Tell me a story.", "--max-tokens=9", "--temperature=1", "--seed=3"]
    expected, undrafted_step_count = generate.main(flags), len(steps)
    steps.clear()
    assert generate.main([*flags, f"--draft-model={generate.MODEL}"]) == expected
    assert len(steps) <= undrafted_step_count / 2


def test_generate_ends_reply_at_stop_text():
    flags = ["What is the capital of France?", "--stop=Berlin", "--stop=of France"]
    assert generate.main(flags) == ["The capital of France"]


def test_documented_command_answers_prompt():
    command = read_documented_command("step.md", "The example engine")
    assert "Paris" in subprocess.check_output(command, cwd=ROOT, text=True, timeout=600)


def test_generate_applies_seed_and_filters():
    def generate_reply(*flags):
        return generate.main(["Tell me a story.", "--max-tokens=6", *flags])

    sampled_reply = generate_reply("--temperature=3", "--seed=1")
    assert (
        sampled_reply
        == generate_reply("--temperature=3", "--seed=1")
        != generate_reply("--temperature=3", "--seed=2")
    )
    greedy_reply = generate_reply()
    assert sampled_reply != greedy_reply
    for greedy_flag in ("--top-k=1", "--top-p=0", "--min-p=1"):
        assert generate_reply("--temperature=3", "--seed=1", greedy_flag) == greedy_reply
