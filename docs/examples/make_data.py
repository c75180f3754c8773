"""Writes the made-up files that the guides use into the working directory."""

import csv
import datetime
import json
import random
from pathlib import Path

from PIL import Image, ImageDraw

draws = random.Random(0)


def write_csv(name, header, rows):
    with open(name, "w", newline="") as file:
        csv.writer(file).writerows([header, *rows])


def write_jsonl(name, rows):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))


def patient(number):
    day = datetime.date(2022, 1, 1) + datetime.timedelta(draws.randrange(900))
    age, dose = draws.randint(20, 80), round(draws.uniform(0, 10), 1)
    site = draws.choice(["north", "south", "west"])
    risk = age / 10 - dose + {"north": -2, "south": 0, "west": 2}[site]
    outcome = "relapse" if risk + draws.gauss(0, 2) > 7 else "well"
    return f"P{number}", day, age if draws.random() > 0.05 else "", dose, site, outcome


def draw(shape, path):
    image = Image.new("RGB", (96, 96), tuple(draws.randint(160, 255) for _ in range(3)))
    left, top, side = draws.randint(8, 32), draws.randint(8, 32), draws.randint(36, 56)
    colour = tuple(draws.randint(0, 120) for _ in range(3))
    getattr(ImageDraw.Draw(image), shape)([left, top, left + side, top + side], colour)
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path)


def review(mood):
    words = {"good": ["great", "lovely", "superb", "fine"], "bad": ["dull", "awful", "poor", "sad"]}
    thing = draws.choice(["film", "book", "meal", "room", "song", "play", "trip", "game"])
    return f"The {thing} was {draws.choice(words[mood])}, on day {draws.randint(1, 365)}.", mood


columns = ["patient", "enrolled", "age", "dose", "site", "outcome"]
write_csv("trial.csv", columns, map(patient, range(3000)))
write_csv("new.csv", columns, map(patient, range(3000, 4000)))

labels = []
for name, shape in {"circle": "ellipse", "square": "rectangle"}.items():
    for number in range(50):
        draw(shape, Path(f"photos/{name}/{number}.jpg"))
        labels.append((f"{name}/{number}.jpg", f"batch-{number // 2}", name))
    draw(shape, Path(f"new-photos/{name}.jpg"))
write_csv("labels.csv", ["file", "batch", "shape"], labels)

write_csv("reviews.csv", ["review", "mood"], map(review, ["good", "bad"] * 50))

sums = [(f"{a} + {b}", str(a + b)) for a in range(1, 9) for b in range(1, 6)]
chats = [
    [{"role": "user", "content": f"What is {term}?"}, {"role": "assistant", "content": total}]
    for term, total in sums
]
write_jsonl("chats.jsonl", ({"messages": messages} for messages in chats))
write_jsonl("pairs.jsonl", ({"prompt": term, "completion": total} for term, total in sums))
write_jsonl(
    "preferences.jsonl",
    ({"prompt": f"{term} =", "chosen": f" {total}", "rejected": " 0"} for term, total in sums),
)
Path("questions.txt").write_text("What is 9 + 3?\n")
