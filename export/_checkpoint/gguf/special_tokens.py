"""The tokens that llama.cpp knows by their text, whatever the file says of them."""

from collections.abc import Collection

# A file names one token as the end, but a model may end its turn with any of these.
END_TEXTS = (
    *("</s>", "<eos>", "[EOS]", "<|endoftext|>", "<|end_of_text|>", "<｜end▁of▁sentence｜>"),  # noqa: RUF001
    *("<|eot|>", "<|eot_id|>", "<|eom_id|>", "<EOT>", "_<EOT>", "[EOT]", "[e~["),
    *("<|im_end|>", "<|ifm|im_end|>", "<|end|>", "<end_of_turn>", "<turn|>", "<end_of_utterance>"),
    *("<|return|>", "<|call|>", "<|calls|>", "<|flush|>", "<|tool_response>"),
)
# The markers of filling in a gap in code, by their role in the file's keys. Each role has one token.
GAP_MARKERS = {
    "fim_pre": ("<|fim_prefix|>", "<fim-prefix>", "<fim_prefix>", "<PRE>", "▁<PRE>", "<|code_prefix|>"),
    "fim_suf": ("<|fim_suffix|>", "<fim-suffix>", "<fim_suffix>", "<SUF>", "▁<SUF>", "<|code_suffix|>"),
    "fim_mid": ("<|fim_middle|>", "<fim-middle>", "<fim_middle>", "<MID>", "▁<MID>", "<|code_middle|>"),
    "fim_pad": ("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"),
    "fim_rep": ("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"),
    "fim_sep": ("<|file_sep|>",),
}
ENDING_ROLES = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
# Control tokens, even if the file marks them as normal ones. The last four are those of gpt-oss.
CONTROL_TEXTS = (*END_TEXTS, "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>")


def plain_texts(tokens: Collection[str]) -> set[str]:
    """In Gemma 4, ``</s>`` is a tag of HTML."""
    return {"</s>"} if "<|tool_response>" in tokens else set()


def message_ends(tokens: Collection[str]) -> set[str]:
    """Those that close one message of a turn that may have several, as in gpt-oss."""
    has_calls = "<|call|>" in tokens or "<|calls|>" in tokens
    return {"<|end|>"} if has_calls and ("<|return|>" in tokens or "<|flush|>" in tokens) else set()
