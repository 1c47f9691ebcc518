"""The disclosure classifier, on sentences and on events, and the condition files that teach it."""

import zlib
from collections import Counter

import numpy as np
import polars as pl
import pytest

from forechart import StudyError
from forechart.tasks.redaction import classifier, hashing
from forechart.tasks.redaction.condition import load_condition
from forechart.tasks.redaction.rules import Redaction
from forechart.tasks.screening.signs import recorded_signs
from support import command, diagnosis, event, note, timeline_of

IPV = Redaction.of_condition("ipv")


def verdicts(rules, *texts):
    judged = rules.detector.judge(pl.Series(texts))
    return ["affirms" if affirms else "mentions" if mentions else "harmless" for mentions, affirms in judged.rows()]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("SHE HIT HER HEAD ON THE FLOOR", "harmless"),
        ("DOG PULLED SO SHE FELL", "harmless"),
        ("Her husband will collect the prescription.", "harmless"),
        ("Due for her IPV booster before travel.", "harmless"),
        ("Pt states Tom hit her in the face.", "affirms"),
        ("She was beaten.", "affirms"),
        ("Su esposo le pega.", "affirms"),
        ("Discloses domestic violence.", "affirms"),
        ("She reports intimate partner violence.", "affirms"),
        ("Counseled on domestic violence.", "mentions"),
        ("Denies domestic violence.", "mentions"),
        ("She has never been hit, kicked or threatened by her partner.", "mentions"),
        ("Feels safe at home.", "mentions"),
        ("Feels safe where she lives, no abuse.", "mentions"),
        ("Does not feel safe at home with her boyfriend.", "affirms"),
        ("Has your partner ever punched or choked you?", "mentions"),
        ("", "harmless"),
        ("???", "harmless"),
    ],
)
def test_sentences_are_judged_by_their_meaning(text, expected):
    assert verdicts(IPV, text) == [expected]


def test_control_is_found_without_a_word_for_abuse():
    assert verdicts(IPV, "He checks her phone and she may not go out.") != ["harmless"]


def test_a_verdict_depends_on_no_other_text(monkeypatch):
    texts = classifier.bundled_examples("ipv")["text"].sample(60, seed=0).str.slice(4).to_list()
    together = verdicts(IPV, *texts)
    assert len(set(together)) == 3
    assert together == [verdicts(IPV, text)[0] for text in texts]
    monkeypatch.setattr(classifier, "_TOKENS_PER_BATCH", 50)
    assert verdicts(IPV, *reversed(texts)) == together[::-1]


def test_a_disclosure_is_not_drowned_in_a_long_text():
    filler = "blood pressure was normal and the wound is healing well " * 20
    assert IPV.detector.mentions(
        pl.Series([filler, f"{filler} her boyfriend punched and choked her {filler}"])
    ).to_list() == [
        False,
        True,
    ]


def slow_features(words):
    def hashed(text):
        return zlib.crc32(text.encode())

    def pair(first, second, kind):
        multiplier = 0x9E3779B97F4A7C15
        return ((hashed(first[:5]) * 4 + kind) * multiplier + hashed(second[:5])) * multiplier % 2**64 >> 46

    features = Counter()
    for word in set(words):
        features[hashed(f"word {word}") % 2**18] += 1
        ngrams = [f"<{word}>"[at : at + n] for n in (3, 4, 5) for at in range(len(word) + 3 - n)]
        for ngram in ngrams:
            features[hashed(ngram) % 2**18] += 1.5 / len(ngrams) ** 0.5
    for at, word in enumerate(words):
        for apart, other in enumerate(words[at + 1 : at + 6]):
            features[pair(word, other, 1)] += 0.35
            features[pair(word, other, 0)] += 0.7 * (apart == 0)
        features[pair(word, words[-1], 2)] += 0.5
    row = np.zeros(2**18)
    row[list(features)] = list(features.values())
    return row / max(len(words), 1) ** 0.5


def test_the_features_are_those_of_a_slow_reference_so_that_saved_classifiers_keep_working():
    tokens = hashing.tokenise(pl.Series(["Él DOESN'T stop, stop: 3+", "", "a", "夫 no? one two three four five six"]))
    assert tokens[0].to_list() == ["el", "doesnt", "stop", "stop", "3", "+"]
    expected = np.stack([slow_features(words.to_list()) for words in tokens])
    features, weights = hashing.SentenceFeatures(tokens), np.random.default_rng(0).normal(size=2**18)
    np.testing.assert_allclose(features.matrix().toarray(), expected)
    np.testing.assert_allclose(features.dot(weights), expected @ weights)


def row(name, text=None, value=None, code="FLO/3040001"):
    return event(code, 1, value, text=text, kind="vital") | {"description": name}


@pytest.mark.parametrize(
    ("given", "is_hidden", "sign"),
    [
        (event("ORDER/REFERRAL TO SAFE HARBOR", 1), True, None),
        (row("CONFIDENTIAL PATIENT"), True, None),
        (row("PERSONAL SAFETY CONCERN", "Yes"), True, "positive screen"),
        (row("PERSONAL SAFETY CONCERN", "No"), True, None),
        (row("R SAFE AT HOME", "No"), True, "positive screen"),
        (row("R SAFE AT HOME", "Yes"), True, None),
        (row("R SAFE AT HOME", value=0), True, "positive screen"),
        (row("R DV SCREEN", "Positive"), True, "positive screen"),
        (row("R DV SCREEN", "Negative"), True, None),
        (row("R DV SCREEN"), True, None),
        (event("IPV screen", 1, text="positive"), True, "positive screen"),
        (event("IPV screen", 1, text="negative"), True, None),
        (row("HARK TOTAL", value=3), True, "positive screen"),
        (row("HARK TOTAL", value=0), True, None),
        (row("HITS TOTAL", value=4), True, None),
        (row("HITS TOTAL", "<11", value=11), True, None),
        (row("HITS TOTAL", "15/20"), True, "positive screen"),
        (row("POLIOVIRUS IPV", "Given"), False, None),
        (event("FLO/R HARK TOTAL", 1, 3), True, "positive screen"),
        (event("CVX/10", 1) | {"description": "IPV"}, True, None),
        (diagnosis("CURRENT_ICD10_LIST", 1, text="I10, Y04.0XXA"), True, None),
        (diagnosis("ICD10CM/T74.11XA", 1), True, "case code"),
        (row("R FALL RISK", "Yes"), False, None),
        (row("URINE HCG", "Positive"), False, None),
        (row("LIVES WITH", "Spouse"), False, None),
        (row(None, "Yes"), False, None),
        (diagnosis("ICD10CM/K46.0", 1) | {"description": "Strangulated hernia"}, False, None),
    ],
)
def test_orders_flags_and_flowsheet_rows(given, is_hidden, sign):
    timeline = timeline_of([given])
    assert IPV.apply(timeline, None).select().is_empty() == is_hidden
    assert recorded_signs(timeline, IPV.detector)["sign"].to_list() == ([sign] if sign else [])


@pytest.mark.parametrize(
    ("text", "note_type", "affirms"),
    [
        ("Wrist pain. Her husband hit her.", "ed", True),
        ("Her husband hit her.", "social work", True),
        ("Do you feel safe at home?\nNo.", "ed", True),
        ("IPV screen:\nPositive", "ed", True),
        ("IPV screen:\nNegative", "ed", False),
        ("Do you feel safe at home?\nYes.", "ed", False),
        ("Has your partner ever hit you? No.", "ed", False),
        ("Afraid of partner.\nNo.", "ed", False),
        ("Denies:\n- being hit by her partner\n- fever", "ed", False),
        ("Denies domestic violence. No concern for abuse.", "ed", False),
        ("Her husband choked her and she could not breathe.", "ed", True),
        ("Denies LOC after being punched by her husband.", "ed", True),
        ("34 F with asthma and migraine who presents with wrist pain after her husband hit her.", "ed", True),
        ("<p>Lungs clear.</p><p>Her husband hit her.</p><p>Return soon.</p>", "ed", True),
        ("Has your partner hit you? \u2612 Yes \u2610 No", "ed", True),
        ("Has your partner hit you? [ ] Yes [x] No", "ed", False),
        ("Denies that her husband hits her, threatens her, or that he has ever choked her.", "ed", False),
        ("Hit, slapped by her husband, kicked by her partner: No", "ed", False),
        ("SHE DENIES THAT\nHER HUSBAND HITS HER.", "ed", False),
        ("Intimate Partner Violence:\nFear of Current or Ex-Partner:\nPhysically Abused:", "ed", False),
        ("Partner hits her: ***\nPartner threatens her: ___\nPartner physically hurts you: 1", "ed", False),
        ("If your partner hurts or threatens you, call 1-800-799-7233.", "ed", False),
        ("Warning signs of abuse:\n* Partner threatens to hurt you", "ed", False),
        ("Her sister was beaten by her husband.", "ed", False),
    ],
)
def test_which_notes_are_signs(text, note_type, affirms):
    assert recorded_signs(timeline_of([note(text, 1, note_type)]), IPV.detector).height == affirms


def test_1_is_no_yes_on_a_scale():
    hurts = [row("PARTNER PHYSICALLY HURTS YOU", value=value) for value in (1, 0, 3)]
    assert [recorded_signs(timeline_of(hurts[:rows]), IPV.detector).height for rows in (2, 3)] == [1, 0]


def own_condition(folder, text, name="own"):
    (folder / f"{name}.toml").write_text(text, encoding="utf-8")
    return str(folder / f"{name}.toml")


def test_a_file_extends_another_by_adding_to_its_lists_and_replacing_its_values(tmp_path):
    own_condition(tmp_path, 'extend = "ipv"\nmin_age = 16\n[case_codes]\n"ICD-10-CM" = ["Z63.0"]', "region")
    own = load_condition(
        own_condition(tmp_path, 'extend = "region.toml"\nsexes = ["male"]\n[notes]\nleave_out = ["chaplain"]')
    )
    assert (own.name, own.min_age, own.sexes) == ("intimate partner violence", 16, ("male",))
    assert own.case_codes["ICD10CM"] == (*IPV.condition.case_codes["ICD10CM"], "Z63.0")
    assert own.notes.leave_out == (*IPV.condition.notes.leave_out, "chaplain")


def test_a_sites_examples_teach_the_classifier_and_are_not_saved(tmp_path):
    examples = """
        extend = "ipv"
        [examples]
        affirms = ["Enrolled in the Kestrel programme."]
        mentions = ["Kestrel leaflet given."]
        harmless = ["Referral to Safe Harbor"]
    """
    texts = ("Kestrel leaflet was given today.", "Enrolled in the Kestrel programme.", "REFERRAL TO SAFE HARBOR")
    assert verdicts(IPV, *texts)[::2] == ["harmless", "mentions"]
    saved = Redaction.of_condition(own_condition(tmp_path, examples)).model_dump_json()
    assert "kestrel" not in saved.lower()
    assert verdicts(Redaction.model_validate_json(saved), *texts) == ["mentions", "affirms", "harmless"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('extend = "own.toml"', "extends itself"),
        ('extend = "absent.toml"', "is not a file"),
        ('extend = "ipv"\n[notes]\ndisclosures = ["\\bkestrel"]', "backspace"),
        ('extend = ["ipv"]', "not one name"),
        ('name = "own"\n[examples]\naffirms = ["Fell."]', "need both"),
        (
            'extend = "ipv"\n[examples]\naffirms = ["Kestrel."]\nharmless = ["Fine.", "kestrel"]',
            "Sentence 2 .*harmless",
        ),
    ],
)
def test_a_faulty_condition_file(tmp_path, text, message):
    with pytest.raises(StudyError, match=message):
        Redaction.of_condition(own_condition(tmp_path, text))


def test_init_writes_a_condition_file_whose_every_suggestion_loads(tmp_path):
    path = tmp_path / "condition.toml"
    assert command("init", "condition", "--out", path)[0] == 0
    assert load_condition(str(path)) == IPV.condition
    lines = path.read_text().splitlines()
    uncommented = [line.removeprefix("# ") if " = " in line or line.startswith("# [") else line for line in lines]
    assert Redaction.of_condition(own_condition(tmp_path, "\n".join(uncommented))).condition != IPV.condition
