"""Seven tasks of SuperGLUE (Wang et al. 2019), as questions whose answer comes last."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path

from gpt2rt.records import Record, read_records
from gpt2rt.tasks import reading, tallies
from gpt2rt.tasks.metrics import accuracy, classification
from gpt2rt.tasks.task import Choice, Example, Outcome, Prompt, Task, Template, choose, gpt1_paper, gpt3_paper

_TRUTH = ("false", "true")
_NO_YES = ("no", "yes")


def _reader(
    names: Sequence[str], labels: Sequence[str], flatten: Callable[[Record], Iterable[Record]] = lambda record: [record]
) -> Callable[[Path], Iterator[Example]]:
    """Labels are in the order in which the hub's copy numbers them. Items that share their first field are a group."""

    def read(path: Path) -> Iterator[Example]:
        for record in (flat for row in read_records(path) for flat in flatten(row)):
            fields = {name: reading.text(record, name) for name in names}
            yield Example(record, fields, reading.label(record, "label", labels), group=fields[names[0]])

    return read


def _worded(text: str, answers: Sequence[str]) -> Template:
    return lambda example: choose(text.format_map(example.fields), answers)


def _flatten_boolq(record: Record) -> list[Record]:
    """Outside SuperGLUE, BoolQ calls its label the answer."""
    if reading.has(record, "label"):
        return [record]
    return [record._replace(fields=record.fields | {"label": reading.optional(record, "answer")})]


def _flatten_wsc(record: Record) -> list[Record]:
    return (
        [record._replace(fields=record.fields | record.get("target", dict))]
        if reading.has(record, "target")
        else [record]
    )


def _read_multirc(path: Path) -> Iterator[Example]:
    for record in (flat for row in read_records(path) for flat in _flatten_multirc(row)):
        fields = {name: reading.text(record, name) for name in ("paragraph", "question")}
        fields["answer"] = record.get("answer", str).strip()  # a few are empty in the official files
        yield Example(record, fields, reading.label(record, "label", _TRUTH), group=fields["paragraph"])


def _flatten_multirc(record: Record) -> Iterator[Record]:
    if not reading.has(record, "passage"):
        yield record
        return
    passage = reading.inner(record, "passage")
    for question in reading.inner_list(passage, "questions"):
        for answer in reading.inner_list(question, "answers"):
            fields = {
                "paragraph": passage.get("text"),
                "question": question.get("question"),
                "answer": answer.get("text"),
            }
            yield record._replace(fields=answer.fields | fields)


def _read_copa(path: Path) -> Iterator[Example]:
    for example in _reader(("premise", "question", "choice1", "choice2"), ("0", "1"))(path):
        if example.fields["question"].lower() not in ("cause", "effect"):
            raise example.record.error(f"'question' must be cause or effect, not {example.fields['question']!r}")
        yield example


def _copa(example: Example) -> Prompt:
    fields = example.fields
    joint = "because" if fields["question"].lower() == "cause" else "so"
    clauses = (fields["choice1"], fields["choice2"])
    lowered = (text if text.startswith(("I ", "I'")) else text[0].lower() + text[1:] for text in clauses)
    return choose(f"{fields['premise'].removesuffix('.')} {joint}", lowered)


def _f1(outcomes: Sequence[Outcome], classes: Sequence[int]) -> tallies.Tally:
    return tallies.f1((o.prediction for o in outcomes), (o.example.label for o in outcomes), classes)


def _multirc_metrics(outcomes: Sequence[Outcome]) -> dict[str, tallies.Tally]:
    """F1 over all answers, and the share of questions that have every answer right."""
    questions = [(o.example.fields["paragraph"], o.example.fields["question"]) for o in outcomes]
    missed = {question for question, o in zip(questions, outcomes, strict=True) if o.prediction != o.example.label}
    sizes = Counter(questions)
    exact = tallies.ratio(((question not in missed) / sizes[question], 1 / sizes[question]) for question in questions)
    return {"f1": _f1(outcomes, (1,)), "exact_match": exact} | classification(outcomes)


_task = partial(Task, home="https://super.gluebenchmark.com/tasks", method=Choice(), metrics=classification)

TASKS = (
    _task(
        name="boolq",
        title="BoolQ",
        format="records with passage, question and label",
        protocol="The passage and the question, then 'no' or 'yes'.",
        read=_reader(("passage", "question"), _TRUTH, _flatten_boolq),
        template=_worded("{passage}\nQuestion: {question}?\nAnswer:", _NO_YES),
        published=gpt3_paper("accuracy", 0.497, 0.605),
    ),
    _task(
        name="cb",
        title="CommitmentBank",
        format="records with premise, hypothesis and label",
        protocol="The premise and the hypothesis, then 'True', 'False' or 'Neither'. F1 is the mean of the three.",
        read=_reader(("premise", "hypothesis"), ("entailment", "contradiction", "neutral")),
        template=_worded(
            "{premise}\nQuestion: {hypothesis}. True, False, or Neither?\nAnswer:", ("True", "False", "Neither")
        ),
        metrics=lambda outcomes: classification(outcomes) | {"f1": _f1(outcomes, (0, 1, 2))},
    ),
    _task(
        name="copa",
        title="COPA",
        format="records with premise, question, choice1, choice2 and label",
        protocol="The premise and 'because' or 'so', then each choice.",
        read=_read_copa,
        template=_copa,
        method=Choice("mean"),
        metrics=accuracy,
        separator="\n",
    ),
    _task(
        name="multirc",
        title="MultiRC",
        format="the official JSONL; records with paragraph, question, answer and label",
        protocol="An item is one answer: the passage, the question and that answer, then 'no' or 'yes'. Exact match is "
        "by question.",
        read=_read_multirc,
        template=_worded("{paragraph}\nQuestion: {question}\nAnswer: {answer}\nIs this answer correct?", _NO_YES),
        metrics=_multirc_metrics,
    ),
    _task(
        name="rte",
        title="RTE",
        format="records with premise, hypothesis and label",
        protocol="The premise and the hypothesis, then 'True' or 'False'.",
        read=_reader(("premise", "hypothesis"), ("entailment", "not_entailment")),
        template=_worded("{premise}\nQuestion: {hypothesis} True or False?\nAnswer:", ("True", "False")),
        published=gpt1_paper("accuracy", 0.560),
    ),
    _task(
        name="wic",
        title="Words in Context",
        format="records with word, sentence1, sentence2 and label",
        protocol="The two sentences and whether the word means the same in both, then 'no' or 'yes'.",
        read=_reader(("word", "sentence1", "sentence2"), _TRUTH),
        template=_worded(
            "{sentence1}\n{sentence2}\nQuestion: Does '{word}' mean the same in both sentences?\nAnswer:", _NO_YES
        ),
    ),
    _task(
        name="wsc",
        title="SuperGLUE's Winograd schemas",
        format="the official JSONL; records with text, span1_text, span2_text and label",
        protocol="The text and whether the pronoun refers to the candidate, then 'no' or 'yes'.",
        read=_reader(("text", "span1_text", "span2_text"), _TRUTH, _flatten_wsc),
        template=_worded("{text}\nQuestion: Does '{span2_text}' refer to '{span1_text}'?\nAnswer:", _NO_YES),
    ),
)
