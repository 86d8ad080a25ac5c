"""Images in the commands, and in the server's three APIs through their own clients."""

import io
import json
import sys

import anthropic
import openai
import pytest
from models import SEEING_EXPORT, assert_refused
from seeing_models import asking, data_url, file_bytes, noise
from servers import KEY, serving

from catlass_ep import LLM

CAT, DOG = noise(50, 40, 1), noise(50, 40, 2)
LENGTH = 12


@pytest.fixture(scope="module")
def answer():
    llm = LLM(SEEING_EXPORT)

    def answer_to(*parts, earlier=()):
        return llm.chat([*earlier, *asking(*parts)], max_new_tokens=LENGTH, temperature=0).text

    assert len({answer_to(CAT, "Hi"), answer_to(DOG, "Hi"), answer_to(CAT, DOG, "Hi"), answer_to("Hi")}) == 4
    return answer_to


@pytest.fixture(scope="module")
def server():
    with serving(str(SEEING_EXPORT), "--temperature=0") as started:
        yield started


@pytest.fixture
def pictures(tmp_path):
    CAT.save(tmp_path / "cat.png")
    DOG.save(tmp_path / "my dog.png")
    return tmp_path / "cat.png", tmp_path / "my dog.png"


def generate(cli, *arguments):
    return cli("generate", SEEING_EXPORT, f"--max-new-tokens={LENGTH}", *arguments)


def test_generate(cli, answer, pictures, tiny_export):
    cat, dog = pictures
    _, out, _ = generate(cli, "--image", cat, "--image", dog, "-p", "Hi", "--json")
    assert json.loads(out)["text"] == answer(CAT, DOG, "Hi")
    assert_refused(generate(cli, "--image", "absent.png", "-p", "Hi"), "there is no image absent.png")
    assert_refused(generate(cli, "--image", __file__, "-p", "Hi"), __file__, "is no image")
    assert_refused(generate(cli, "--image", cat, "-p", "Hi", "--no-chat-template"), "needs the chat template")
    assert_refused(generate(cli, "--image", cat, "--prompts", cat), "a field named image")
    assert_refused(cli("generate", tiny_export, "--image", cat, "-p", "Hi"), "cannot see")


def test_a_chat_begins_with_the_image(cli, answer, pictures, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"Hi\nMore\n/reset\nHi\n")))
    _, out, _ = generate(cli, "--image", pictures[0], "--chat", "--json")
    first, second, after_reset = (json.loads(line) for line in out.strip().split("\n"))
    assert first["text"] == after_reset["text"] == answer(CAT, "Hi")
    assert second["text"] == answer(
        "More", earlier=[*asking(CAT, "Hi"), {"role": "assistant", "content": first["text"]}]
    )


def test_a_job_reads_images_beside_its_file(cli, answer, pictures, tmp_path):
    (tmp_path / "cut.png").write_bytes(file_bytes(CAT)[:900])
    in_message = [{"role": "user", "content": [{"type": "image", "path": "cat.png"}, "Hi"]}]
    records = [
        {"image": name} for name in ("cat.png", ["cat.png", "my dog.png"], data_url(DOG), None, "cut.png", 3)
    ]
    records += [{"images": ["cat.png"]}, {"image": "absent.png"}, {"prompt": None, "messages": in_message}]
    (tmp_path / "p.jsonl").write_text("\n".join(json.dumps({"prompt": "Hi"} | record) for record in records))
    status, out, err = generate(cli, "--prompts", tmp_path / "p.jsonl")
    texts = {result["line"]: result["text"] for result in map(json.loads, out.strip().split("\n"))}
    cat = answer(CAT, "Hi")
    assert status == 2 and texts == {
        1: cat,
        2: answer(CAT, DOG, "Hi"),
        3: answer(DOG, "Hi"),
        4: answer("Hi"),
        9: cat,
    }
    for words in ("5: cut.png is a damaged", "6: image is 3", "did you mean 'image'", "8: cannot read"):
        assert words in err

    (tmp_path / "p.csv").write_text("Prompt;Image\r\nHi;my dog.png \r\nHi;\r\n", "utf-8-sig")
    _, out, _ = generate(cli, "--prompts", tmp_path / "p.csv")
    texts = {result["line"]: result["text"] for result in map(json.loads, out.strip().split("\n"))}
    assert texts == {2: answer(DOG, "Hi"), 3: answer("Hi")}


def test_a_job_does_not_resume_over_another_image(cli, pictures, tmp_path):
    (tmp_path / "p.jsonl").write_text('{"prompt": "Hi", "image": "cat.png"}')
    job = ["--prompts", tmp_path / "p.jsonl", "--output", tmp_path / "out.jsonl"]
    assert generate(cli, *job)[0] == 0 and "1 results already" in generate(cli, *job)[2]
    DOG.save(pictures[0])
    assert_refused(generate(cli, *job), "answers line 1 for another prompt")


def chat_body(url):
    return [
        {
            "role": "user",
            "content": [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "Hi"}],
        }
    ]


def responses_parts(url):
    return [{"type": "input_image", "image_url": url, "detail": "auto"}, {"type": "input_text", "text": "Hi"}]


def anthropic_blocks(image):
    source = {"type": "base64", "media_type": "image/png", "data": data_url(image).partition(",")[2]}
    return [{"type": "image", "source": source}, {"type": "text", "text": "Hi"}]


@pytest.mark.parametrize("image", [CAT, DOG], ids=["cat", "dog"])
def test_each_api_sees(server, answer, image):
    client = server.client
    messages = chat_body(data_url(image))
    reply = client.chat.completions.create(model="any", messages=messages, max_tokens=LENGTH, n=2)
    assert [choice.message.content for choice in reply.choices] == [answer(image, "Hi")] * 2
    assert server.answer("tokenize", {"messages": messages})["count"] == reply.usage.prompt_tokens

    said = [{"role": "user", "content": responses_parts(data_url(image))}]
    assert client.responses.create(model="any", input=said, max_output_tokens=LENGTH).output_text == answer(
        image, "Hi"
    )

    other = anthropic.Anthropic(base_url=str(client.base_url).removesuffix("v1/"), api_key=KEY, max_retries=0)
    said = [{"role": "user", "content": anthropic_blocks(image)}]
    with other.messages.stream(model="any", messages=said, max_tokens=LENGTH) as stream:
        assert stream.get_final_text() == answer(image, "Hi")
    assert other.messages.count_tokens(model="any", messages=said).input_tokens == reply.usage.prompt_tokens


def test_a_tool_may_return_an_image(server):
    def tokens(path, **body):
        return server.answer(path, body)["input_tokens"]

    results = [
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": blocks}]}
        for blocks in (anthropic_blocks(CAT), anthropic_blocks(CAT)[1:])
    ]
    with_image, without = (tokens("messages/count_tokens", messages=[result]) for result in results)
    output = {"type": "function_call_output", "call_id": "a", "output": responses_parts(data_url(CAT))}
    assert tokens("responses/input_tokens", input=[output]) == with_image > without + 25


def test_the_server_reads_no_path_and_fetches_no_address(server, pictures):
    own_address = f"{server.client.base_url}models"
    for url in (str(pictures[0]), pictures[0].as_uri(), own_address):
        for path, body in {
            "chat/completions": {"messages": chat_body(url)},
            "responses": {"input": [{"role": "user", "content": responses_parts(url)}]},
            "tokenize": {"messages": [{"role": "user", "content": [{"type": "image", "path": url}]}]},
        }.items():
            assert "no address is fetched, and no file is read" in server.refusal(path, body)["message"]
    said = [{"role": "user", "content": [{"type": "image", "source": {"type": "url", "url": own_address}}]}]
    assert (
        "fetches and stores no image"
        in server.refusal("messages", {"messages": said, "max_tokens": 1})["message"]
    )


@pytest.mark.parametrize("streams", [False, True])
def test_a_damaged_image_is_the_clients_fault(server, streams):
    with pytest.raises(openai.APIError, match="image 1 is a damaged image"):
        list(
            server.client.chat.completions.create(
                model="any", messages=chat_body(data_url(CAT)[:902]), stream=streams
            )
        )


def test_a_photo_of_a_phones_size_fits_a_request(server):
    url = data_url(noise(2200, 1700))
    assert len(url) > 14e6 and server.answer(
        "chat/completions", {"messages": chat_body(url), "max_tokens": 1}
    )
