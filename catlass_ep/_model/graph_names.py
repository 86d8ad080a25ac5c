"""Names in an exported model that genai_config.json has no place for."""

LOGITS_START = "logits_start"
PLANNED_LENGTHS = "planned_lengths"
# A metadata entry: sequences of more tokens than this take other rotary frequencies at every position.
LONG_AFTER = "catlass_ep.long_rotary_after"
# A metadata entry with the sampling settings that the checkpoint recommends, as JSON.
SAMPLING = "catlass_ep.sampling"
# A paged graph's metadata entry that says how adapters fit it (_model/lora_sites.py).
LORA_SITES = "catlass_ep.lora_sites"

# Inputs of graphs by optimum and onnx-community.
CACHE_BRANCH, LOGITS_TO_KEEP = "use_cache_branch", "num_logits_to_keep"

# The inputs of a paged graph, and the dynamic sizes of its pools.
BLOCK_TABLE, Q_LENS, KV_LENS, LOGITS_ROWS = "block_table", "q_lens", "kv_lens", "logits_rows"
PAGES, PAGE_SIZE = "pages", "page_size"

# A paged graph's optional inputs, which are empty by default. ``Span`` in _engine/step.py explains them.
POSITIONS, PARENTS = "position_ids", "parents"
EMBEDDING_ROWS, GIVEN_EMBEDDINGS = "embedding_rows", "embeddings"
AHEAD, PLACES = "ahead", "places"
# Those of recurrent layers, which keep guesses out of their states. The op CausalConv explains them.
GUESS_COUNTS, ACCEPTED = "guess_counts", "accepted"
# What a step can give for a token: its logits, the input of the output layer, and that of the first layer.
STEP_OUTPUTS = LOGITS, HIDDEN_STATES, TOKEN_EMBEDDINGS = "logits", "hidden_states", "token_embeddings"

# A metadata entry that lists the layers' states, and their kinds. The first kind has a slot for each token:
# keys, values or a latent. The second has a fixed size.
STATES = "catlass_ep.states"
PER_TOKEN, RECURRENT = "per_token", "recurrent"

# A metadata entry of a decoder that can see (_model/images/settings.py). Its vision graph takes these patches
# and their PLACES.
IMAGE_SETTINGS, PATCHES = "catlass_ep.image_settings", "patches"

# An encoder has one of these outputs, and a metadata entry that says how texts become its tokens.
EMBEDDINGS, SCORES = "sentence_embedding", "scores"
TEXT_SETTINGS = "catlass_ep.text_settings"


def guesses_of(state: str) -> str:
    """The input or output for the saved guesses of a recurrent state's input or output."""
    return f"{state}.guesses"
