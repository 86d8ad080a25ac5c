"""Ten pictures of the kinds that people ask about, each with a question."""

import numpy as np
from PIL import Image, ImageDraw


def _canvas(width, height, colour="white"):
    image = Image.new("RGB", (width, height), colour)
    return image, ImageDraw.Draw(image)


def _lines(width, height, text, size, ink="black", paper="white"):
    image, draw = _canvas(width, height, paper)
    draw.multiline_text((size, size), text, ink, font_size=size, spacing=size // 2)
    return image


def _bars():
    image, draw = _canvas(800, 500)
    draw.text((260, 15), "Apples sold", "black", font_size=36)
    for index, (month, count) in enumerate({"May": 12, "June": 30, "July": 21, "August": 7}.items()):
        left = 90 + 170 * index
        draw.rectangle((left, 440 - 11 * count, left + 110, 440), "steelblue")
        draw.text((left + 40, 408 - 11 * count), str(count), "black", font_size=26)
        draw.text((left + 15, 450), month, "black", font_size=26)
    draw.line((60, 80, 60, 440, 760, 440), "black", 3)
    return image


def _pie():
    image, draw = _canvas(700, 450)
    slices = [
        ("Tea 50%", 0, 180, "seagreen"),
        ("Coffee 30%", 180, 288, "brown"),
        ("Milk 20%", 288, 360, "gold"),
    ]
    for index, (label, start, end, colour) in enumerate(slices):
        draw.pieslice((30, 40, 400, 410), start, end, colour)
        draw.rectangle((440, 130 + 70 * index, 475, 165 + 70 * index), colour)
        draw.text((490, 130 + 70 * index), label, "black", font_size=30)
    return image


def _shapes():
    image, draw = _canvas(900, 300)
    draw.ellipse((40, 40, 260, 260), "red")
    draw.rectangle((340, 40, 560, 260), "blue")
    draw.polygon((750, 40, 870, 260, 630, 260), "green")
    return image


def _house():
    image, draw = _canvas(640, 360, "skyblue")
    draw.rectangle((0, 280, 640, 360), "forestgreen")
    draw.ellipse((520, 25, 600, 105), "yellow")
    draw.rectangle((180, 170, 360, 300), "wheat")
    draw.polygon((160, 170, 270, 80, 380, 170), "firebrick")
    draw.rectangle((250, 225, 290, 300), "saddlebrown")
    return image


def _login():
    image, draw = _canvas(1280, 600, "whitesmoke")
    draw.text((480, 70), "Sign in", "black", font_size=52)
    for top, label in [(190, "Email address"), (300, "Password")]:
        draw.rectangle((400, top, 880, top + 70), "white", "grey", 2)
        draw.text((420, top + 18), label, "grey", font_size=30)
    draw.rounded_rectangle((400, 420, 880, 495), 12, "royalblue")
    draw.text((570, 438), "Continue", "white", font_size=34)
    return image


def _sunset():
    heights = np.linspace(0, 1, 300)[:, None, None]
    colours = (1 - heights) * [60, 40, 130] + heights * [255, 150, 40]
    grain = np.random.default_rng(0).normal(0, 6, (300, 700, 3))
    image = Image.fromarray((colours + grain).clip(0, 255).astype(np.uint8))
    ImageDraw.Draw(image).polygon((0, 300, 180, 150, 330, 250, 480, 120, 700, 300), "black")
    return image


def drawings():
    receipt = "CORNER BAKERY\n\nBread  3.20\nButter  2.45\nCoffee  4.10\n\nTOTAL  9.75\n\nThank you!"
    letter = "Dear neighbours,\nthe water will be turned off on Tuesday\n"
    letter += "from nine until noon, while we mend a pipe."
    code = "def area(width, height):\n    return width * height\n\nprint(area(3, 4))"
    return {
        "sign": (_lines(620, 220, "ROAD CLOSED", 70, "white", "darkred"), "What does the sign say?"),
        "receipt": (_lines(360, 720, receipt, 32), "What was bought, and what is the total?"),
        "letter": (_lines(1000, 330, letter, 40), "Read this letter aloud."),
        "code": (_lines(760, 340, code, 34, "lightgreen", "black"), "What does this code do?"),
        "bars": (_bars(), "Describe the chart. Which month is highest?"),
        "pie": (_pie(), "Describe this chart."),
        "shapes": (_shapes(), "Name each shape and its colour."),
        "house": (_house(), "Describe this image."),
        "login": (_login(), "Describe this screenshot."),
        "sunset": (_sunset(), "Describe this image in detail."),
    }
