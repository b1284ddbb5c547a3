"""Tests the general docs pages. A framework's or engine's page is tested in its nox session."""

import pytest

from docs import generate
from serveops.core.op_table import OPS
from tests.support.snippets import ROOT, read_python_blocks

TOPICS = ("ops", "errors", "sampling", "distributed", "step", "positions", "lm-head")
PAGES = ("README.md", *(f"docs/{topic}.md" for topic in TOPICS))


@pytest.mark.parametrize("page", PAGES)
def test_page_examples_run_without_error(page):
    for block in read_python_blocks(page):
        if "import paddle" not in block:  # tests/paddle runs the Paddle examples.
            exec(block, {})


@pytest.mark.parametrize("page", generate.PAGES)
def test_page_matches_generated_content(page):
    assert (ROOT / page).read_text() == generate.generate_page(page), (
        "run `python -m docs.generate`"
    )


def test_api_page_documents_every_op():
    assert not [op for op in OPS if f"\ndef {op}(" not in generate.generate_page("docs/api.md")]
