"""Prompts that measure guessing. Nothing may be learnt from them or tuned on them."""

from pydoc_data.topics import topics

KINDS = {
    "chat": [
        "My sister is visiting with her two small kids and it will rain all week. What could we do together?",
        "I start a new job on Monday and I'm nervous about meeting the team. Do you have any advice for me?",
        "Our neighbour's dog barks for hours while they are at work. How should I bring it up with them?",
        "I keep buying vegetables and throwing half of them away. Can you help me get better at this?",
    ],
    "explanation": [
        "Why does bread go stale, and why does it happen faster in the fridge? Explain it in some detail.",
        "Explain how a ship is raised and lowered by the locks of a canal, and where the water comes from.",
        "What does a central bank hope to achieve when it raises interest rates? Walk me through it.",
        "Explain how noise-cancelling headphones work, and why they do better on engines than on voices.",
    ],
    "code": [
        "Write a Python function that merges overlapping time intervals, with a docstring and an example.",
        "Write a JavaScript function that groups a list of orders by customer and totals their spending.",
        "Write a C program that reads a text file and prints its longest line, with error handling.",
        "Write a Python script that renames the photos in a folder after the date of their last change.",
    ],
    "story": [
        "Write a short story about a night bus driver whose last passenger will not say where she is going.",
        "Tell a bedtime story about a hedgehog who opens a post office in the forest.",
        "Write a story in which two retired rivals are forced to share a garden plot.",
        "Write the opening of a novel about a piano tuner who finds a key hidden inside an instrument.",
    ],
}
OTHER_LANGUAGES = [
    "Erkläre mir bitte ausführlich auf Deutsch, warum die Blätter im Herbst ihre Farbe ändern.",
    "请用中文写一篇短文。介绍你最喜欢的季节以及原因。",
    "Raconte en français une histoire sur un boulanger qui perd l'odorat.",
    "Расскажи подробно по-русски, как подготовиться к долгому походу.",
]
QUOTING = "Repeat the following text exactly, word for word.\n\n" + " ".join(
    topics["execmodel"].split()[4:130]
)
# An engine answers this before it is timed.
WARM_UP = "Describe a market square on a busy morning."
