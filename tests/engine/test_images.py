"""Images in a chat: their forms, what is computed only once, and that nobody waits for another's image."""

import io
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
from models import SEEING_EXPORT
from PIL import Image
from seeing_models import SEEING, asking, data_url, file_bytes, noise, our_prompt

from catlass_ep import LLM, InputError
from catlass_ep._base.errors import ContextLengthError
from catlass_ep._engine.chat import ChatPrompt
from catlass_ep._engine.chat_input import ChatInput
from catlass_ep._engine.engine import run_to_end
from catlass_ep._engine.vision import Vision
from catlass_ep.export import export_llm

CAT, DOG = noise(50, 40, 1), noise(50, 40, 2)
SETTINGS = {"max_new_tokens": 4, "ignore_eos": True, "logprobs": 0, "temperature": 0}


@pytest.fixture(scope="module", params=["smolvlm", "qwen3_5", "gemma3"])
def folder(request, tmp_path_factory):
    """With only keys and values, with a recurrent state, and with windows."""
    work = tmp_path_factory.mktemp("seeing")
    return export_llm(SEEING[request.param]().save(work / "source"), work / "out", "none")


@pytest.fixture
def encoded():
    """Records each run of a vision graph over a whole image."""
    with mock.patch.object(Vision, "_computed", autospec=True, side_effect=Vision._computed) as computed:
        yield computed


def chances(llm, messages, **settings):
    return [entry.logprob for entry in llm.chat(messages, **SETTINGS | settings).logprobs]


def test_every_form_of_an_image_gives_one_answer(tmp_path, monkeypatch):
    llm = LLM(SEEING_EXPORT, prefix_mb=0)
    monkeypatch.chdir(tmp_path)
    CAT.save("cat.png")
    forms = [
        *(CAT, file_bytes(CAT), tmp_path / "cat.png", Image.open(io.BytesIO(file_bytes(CAT)))),
        {"type": "image_url", "image_url": {"url": data_url(CAT), "detail": "auto"}},
        {"type": "image_url", "image_url": data_url(CAT)},
        {"type": "image", "path": "cat.png"},
    ]
    expected = chances(llm, asking(CAT, "Hi"))
    assert all(chances(llm, [{"role": "user", "content": [form, "Hi"]}]) == expected for form in forms)
    assert chances(llm, asking(DOG, "Hi")) != expected


def test_a_second_question_computes_nothing_twice(folder, encoded, steps):
    llm = LLM(folder)
    assert llm.chat(asking("Hi"), **SETTINGS) and llm._engine.vision.session is None
    messages = asking(CAT, "One?")
    first = llm.chat(messages, **SETTINGS)
    steps.clear()
    later = llm.chat([*messages, first.message, *asking("Two?")], **SETTINGS)
    again = llm.chat(asking(CAT, "Three?"), **SETTINGS)
    image_end = our_prompt(llm, messages)[1].images[0].end
    assert later.cached_tokens > image_end and again.cached_tokens >= image_end
    assert not any(span.embeddings for step in steps for span in step)
    # After another text, the cache of the decoder is of no use, but the image's embeddings are.
    llm.chat(asking("Four?", CAT), **SETTINGS)
    assert encoded.call_count == 1
    fresh = chances(LLM(folder), asking(CAT, "Three?"))
    assert [entry.logprob for entry in again.logprobs] == pytest.approx(fresh, abs=1e-4)


def test_another_image_never_gets_the_cache(folder):
    llm = LLM(folder)
    nearly = CAT.copy()
    nearly.paste((0, 0, 0), (45, 35, 50, 40))
    words = "Many words, which fill more than a page. " * 4
    expected = chances(LLM(folder), asking(nearly, words))
    assert chances(llm, asking(CAT, words)) != pytest.approx(expected, abs=1e-4)
    result = llm.chat(asking(nearly, words), **SETTINGS)
    assert result.cached_tokens <= our_prompt(llm, asking(nearly))[1].images[0].indices[0]
    assert [entry.logprob for entry in result.logprobs] == pytest.approx(expected, abs=1e-4)


def test_owners_share_no_image(encoded):
    engine = LLM(SEEING_EXPORT)._engine
    for owner in ("a", "b", "a"):
        turn = ChatPrompt(engine, ChatInput(asking(owner * 2, CAT)), SETTINGS, owner).turn()
        run_to_end(engine.follow([turn.request]))
    assert encoded.call_count == 2


def test_a_saved_prompt_spares_the_vision_graph(folder, tmp_path, encoded):
    messages = asking(CAT, "word " * 105)
    llm = LLM(folder, prompt_cache=tmp_path)
    expected = chances(llm, messages)
    llm._engine.client.scheduler.transfers.writer.wait()
    assert chances(LLM(folder, prompt_cache=tmp_path), messages) == pytest.approx(expected, abs=1e-4)
    assert encoded.call_count == 1
    assert LLM(folder, prompt_cache=tmp_path).chat(asking(DOG, "word " * 105), **SETTINGS).cached_tokens < 20


@pytest.mark.parametrize("batch_size", [1, 8])
def test_others_get_answers_while_an_image_is_encoded(batch_size, monkeypatch):
    llm = LLM(SEEING_EXPORT, batch_size=batch_size)
    has_begun, may_end = threading.Event(), threading.Event()
    compute = Vision._computed

    def held_up(*arguments):
        has_begun.set()
        assert may_end.wait(60)
        return compute(*arguments)

    monkeypatch.setattr(Vision, "_computed", held_up)
    with ThreadPoolExecutor() as threads:
        seeing = threads.submit(llm.chat, asking(CAT, "Hi"), **SETTINGS)
        stream = llm.chat(asking(DOG, "Hi"), stream=True, **SETTINGS)
        cancelled = threads.submit(stream.result)
        assert has_begun.wait(60)
        assert llm.chat(asking("Hi"), **SETTINGS | {"max_new_tokens": 100}).completion_tokens == 100
        assert not seeing.done()
        stream.cancel()
        may_end.set()
        assert seeing.result().completion_tokens == 4 and cancelled.result().finish == "cancelled"


def test_a_small_pool_takes_turns(folder):
    conversations = [asking(noise(40, 40, seed), "a" * 60) for seed in range(4)]
    expected = [chances(LLM(folder), messages, max_new_tokens=70) for messages in conversations]
    llm = LLM(folder, pool_tokens=384)
    with ThreadPoolExecutor(4) as threads:
        found = list(threads.map(lambda messages: chances(llm, messages, max_new_tokens=70), conversations))
    np.testing.assert_allclose(found, expected, atol=1e-3)


def test_a_text_cannot_spell_an_image():
    llm = LLM(SEEING_EXPORT)
    plain, forged = (our_prompt(llm, asking(CAT, text)) for text in ("", "<|image><|image|><image|>"))
    assert len(forged[0]) == len(plain[0]) + 25
    assert [image.indices for image in forged[1].images] == [image.indices for image in plain[1].images]


def test_images_in_a_tools_result_and_a_system_message_keep_their_places(folder):
    llm = LLM(folder)
    roles = {"system": noise(9, 9), "user": CAT, "tool": DOG}
    _, inputs = our_prompt(llm, [{"role": role, "content": [image, "a"]} for role, image in roles.items()])
    assert [image.digest for image in inputs.images] == [
        our_prompt(llm, asking(image))[1].images[0].digest for image in roles.values()
    ]
    assert our_prompt(llm, [{"role": "tool", "content": [CAT]}])[0][5:] == our_prompt(llm, asking(CAT))[0][5:]


def test_refusals(tiny_export, tmp_path):
    with pytest.raises(InputError, match=r"the request has an image, but .* cannot see"):
        LLM(tiny_export).chat(asking(CAT, "Hi"))
    llm = LLM(SEEING_EXPORT)
    with pytest.raises(ContextLengthError, match="the images take 750 tokens"):
        llm.chat(asking(*[CAT] * 30))
    with pytest.raises(InputError, match="image 2 is a damaged image"):
        llm.chat(asking(CAT, file_bytes(DOG)[:900]))
    with pytest.raises(InputError, match=r"image 1 is a ndarray, but must be"):
        llm.chat(asking(np.zeros((2, 2, 3))))
    assert llm.chat(asking(CAT), **SETTINGS).completion_tokens == 4

    copy = shutil.copytree(SEEING_EXPORT, tmp_path / "copy")
    (copy / "chat_template.jinja").write_text(
        "{% for m in messages %}{{ m.content if m.content is string }}"
        "{% for p in m.content if p.type == 'text' %}{{ p.text }}{% endfor %}{% endfor %}"
    )
    with pytest.raises(InputError, match=r"the chat template wrote <\|image> 0 time"):
        LLM(copy).chat(asking(CAT, "Hi"))


@pytest.mark.parametrize(
    ("name", "message"), [("vision.onnx", "is not the one"), ("vision.onnx.data", "is damaged")]
)
def test_a_vision_graph_that_has_changed_is_refused(tmp_path, name, message):
    copy = shutil.copytree(SEEING_EXPORT, tmp_path / "copy")
    llm = LLM(copy)
    content = bytearray((copy / name).read_bytes())
    content[-100] ^= 1
    (copy / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        llm.chat(asking(CAT, "Hi"))


def test_seeing_needs_neither_torch_nor_transformers(tmp_path):
    CAT.save(tmp_path / "cat.png")
    program = (
        "import sys, pathlib, catlass_ep; llm = catlass_ep.LLM(sys.argv[1]); llm.generate('a', 1);"
        "assert 'PIL' not in sys.modules;"
        "llm.chat([{'role': 'user', 'content': [pathlib.Path(sys.argv[2])]}], max_new_tokens=1);"
        "assert not {'torch', 'transformers'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", program, SEEING_EXPORT, tmp_path / "cat.png"], check=True)


def test_a_stored_export_still_sees_the_same():
    llm = LLM(SEEING_EXPORT, {"compute": "fp32"})
    ids, inputs = our_prompt(llm, asking(CAT, "Hi"))
    found = llm._engine.forward(ids, len(ids) - 4, inputs=inputs)
    np.testing.assert_allclose(found, np.load(SEEING_EXPORT / "logits.npy"), rtol=0, atol=2e-3)
