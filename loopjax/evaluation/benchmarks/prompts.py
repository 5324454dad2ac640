"""Each task's row as a zero-shot item, worded as lm-evaluation-harness or OLMES words it.

Published figures depend on every character here, oddities included.
"""

import ast
import re
from collections.abc import Callable, Sequence

from loopjax.evaluation.benchmarks.items import Item, Request
from loopjax.evaluation.benchmarks.rows import BenchmarkRow

UNCONDITIONAL_CONTEXT = "Answer:"


def _question(text: str) -> str:
    return f"Question: {text}\nAnswer:"


def _multiple_choice(context: str, choices: Sequence[str], gold: int) -> Item:
    return Item(
        requests=tuple(Request(context, f" {choice}") for choice in choices),
        gold=gold,
        unconditional=tuple(Request(UNCONDITIONAL_CONTEXT, f" {choice}") for choice in choices),
    )


def _reference_answer(context: str, answer: str) -> Item:
    return Item((Request(context, f" {answer}"),), gold=0)


def _science_question(row: BenchmarkRow) -> tuple[str, list[str], int]:
    """The stem, choices and answer of ARC or OpenBookQA, in Ai2's or Hugging Face's layout."""
    if isinstance(row.get("question"), dict):
        stem = row.text("question.stem")
        choices = [
            BenchmarkRow({"choice": choice}, row.place)
            for choice in row.choices("question.choices")
        ]
        texts = [choice.text("choice.text") for choice in choices]
        labels = [choice.value("choice.label") for choice in choices]
    else:
        stem = row.text("question_stem" if "question_stem" in row.fields else "question")
        texts, labels = row.texts("choices.text"), row.choices("choices.label")
        if len(texts) != len(labels):
            raise row.error(f"'choices' has {len(texts)} texts but {len(labels)} labels.")
    return stem, texts, row.gold("answerKey", labels)


def arc(row: BenchmarkRow, format: str) -> Item:
    stem, choices, gold = _science_question(row)
    return _multiple_choice(_question(stem), choices, gold)


def openbookqa(row: BenchmarkRow, format: str) -> Item:
    stem, choices, gold = _science_question(row)
    return _multiple_choice(_question(stem) if format == "olmes" else stem, choices, gold)


def piqa(row: BenchmarkRow, format: str) -> Item:
    goal = row.text("goal")
    context = f"Goal: {goal}\nAnswer:" if format == "olmes" else _question(goal)
    choices = [row.text("sol1"), row.text("sol2")]
    return _multiple_choice(context, choices, row.gold("label", range(2)))


def hellaswag(row: BenchmarkRow, format: str) -> Item:
    opening = row.text("ctx_b", may_be_blank=True).capitalize()
    context = f"{row.text('activity_label')}: {row.text('ctx_a')} {opening}"
    endings = [_without_wikihow_markup(ending, format) for ending in row.texts("endings")]
    gold = row.gold("label", range(len(endings)))
    return _multiple_choice(_without_wikihow_markup(context, format), endings, gold)


def _without_wikihow_markup(text: str, format: str) -> str:
    # The harness doubles a full stop that comes before a title; OLMES does not.
    title = r"\.? \[title\]" if format == "olmes" else r" \[title\]"
    sentences = re.sub(title, ". ", text.strip())
    return re.sub(r"\[[^\]\n]*\]", "", sentences).replace("  ", " ")


def winogrande(row: BenchmarkRow, format: str) -> Item:
    """Each option fills the blank, and the rest of the sentence is scored after it."""
    before, blank, after = row.text("sentence").partition("_")
    if not blank:
        raise row.error("'sentence' has no '_' to mark its blank.")
    options = row.text("option1"), row.text("option2")
    requests = tuple(Request(before + option, f" {after.strip()}") for option in options)
    return Item(requests, row.gold("answer", (1, 2)))


def copa(row: BenchmarkRow, format: str) -> Item:
    premise = re.sub(r"[.!?]$", "", row.text("premise").strip())
    asked = row.text("question").strip().lower()
    if asked not in ("cause", "effect"):
        raise row.error(f"'question' is {asked!r:.60}; expected cause or effect.")
    # The harness puts a space of its own before the one that joins choice to context.
    padding = " " if format == "harness" else ""
    sentences = row.text("choice1"), row.text("choice2")
    choices = [padding + sentence[0].lower() + sentence[1:] for sentence in sentences]
    context = f"{premise} {'because' if asked == 'cause' else 'therefore'}"
    return _multiple_choice(context, choices, row.gold("label", range(2)))


def socialiqa(row: BenchmarkRow, format: str) -> Item:
    question = f"{row.text('context')} {row.text('question')}"
    context = _question(question) if format == "olmes" else f"Q: {question}\nA:"
    choices = [row.text(f"answer{letter}") for letter in "ABC"]
    return _multiple_choice(context, choices, row.gold("label", (1, 2, 3)))


def sciq(row: BenchmarkRow, format: str) -> Item:
    support = row.text("support", may_be_blank=True).lstrip()
    choices = [*(row.text(f"distractor{n}") for n in (1, 2, 3)), row.text("correct_answer")]
    return _multiple_choice(f"{support}\n{_question(row.text('question'))}", choices, gold=3)


def race(row: BenchmarkRow, format: str) -> Item:
    """An article's last question is scored, after its other questions and their answers."""
    text = row.text("problems")
    try:
        *solved, last = (
            BenchmarkRow(dict(problem), row.place) for problem in ast.literal_eval(text)
        )
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        raise row.error("'problems' must hold a list of one or more questions.") from None

    def options(problem: BenchmarkRow) -> tuple[list[str], int]:
        texts = [str(option) for option in problem.choices("options")]
        return texts, problem.gold("answer", "ABCD"[: len(texts)])

    context = f"Article: {row.text('article')}\n\n"
    for problem in solved:
        question, (texts, gold) = problem.text("question", may_be_blank=True), options(problem)
        has_gap = question.endswith("  _  .")
        context += f"{question[:-5] if has_gap else _question(question) + ' '}{texts[gold]}\n"
    return _multiple_choice(context + last.text("question", may_be_blank=True), *options(last))


def lambada(row: BenchmarkRow, format: str) -> Item:
    text = row.text("text").rstrip()
    # The harness splits at a space only, so a "word" may hold a line break.
    context, _, word = (" ".join(text.split()) if format == "olmes" else text).rpartition(" ")
    if not (context.strip() and word):
        raise row.error("'text' needs two or more words with spaces between, to have a last word.")
    return Item((Request(context, f" {word}"),), gold=0, is_last_word=True)


def gsm8k(row: BenchmarkRow, format: str) -> Item:
    question, answer = row.text("question"), row.text("answer")
    if format == "harness":
        return _reference_answer(_question(question), answer)
    working, mark, result = answer.rpartition("####")
    working = re.sub(r"<<.*?>>", "", working).strip()
    if not (mark and working and result.strip()):
        raise row.error("'answer' must give the working, then '####' and the result.")
    sentences = working[0].upper() + working[1:].removesuffix(".")
    spaced = re.sub(r"[-+*/=]", r" \g<0> ", f"{sentences}. So the answer is {result.strip()}.")
    return _reference_answer(_question(question), " ".join(spaced.split()))


def math(row: BenchmarkRow, format: str) -> Item:
    """Minerva's wording, which OLMES and the harness's `minerva_math` share."""
    return _reference_answer(f"Problem:\n{row.text('problem')}\n\nSolution:", row.text("solution"))


def math_subject(row: BenchmarkRow) -> str:
    """`Counting & Probability` as `counting_and_probability`, the name of its folder."""
    subject = row.text("subject" if "subject" in row.fields else "type")
    return "_".join(re.findall(r"\w+", subject.lower().replace("&", " and ")))


def solved_example(item: Item, format: str) -> str:
    """An item with its right answer, as it stands before a few-shot question."""
    gold = item.requests[item.gold]
    # The harness joins LAMBADA's target, which starts with a space, with one more.
    padding = " " if item.is_last_word and format == "harness" else ""
    return f"{gold.context}{padding}{gold.continuation}\n\n"


PROMPTS: dict[str, Callable[[BenchmarkRow, str], Item]] = {
    "arc_easy": arc,
    "arc_challenge": arc,
    "hellaswag": hellaswag,
    "piqa": piqa,
    "winogrande": winogrande,
    "openbookqa": openbookqa,
    "copa": copa,
    "socialiqa": socialiqa,
    "sciq": sciq,
    "race": race,
    "lambada": lambada,
    "gsm8k": gsm8k,
    "math": math,
}
