"""Patient ids, within one source and across sources."""

import random

import pytest

from pneumo_keras.data.patients import assign_patients, normalize_patient_id


def get_patients(*images):
    """Return the patients of images that are each given as `TABLE_ID,HEADER_ID,DIRECTORY`."""
    table_ids, header_ids, directories = zip(*(image.split(",") for image in images), strict=True)
    paths = [f"{directory}/a.png" for directory in directories]
    return assign_patients(
        table_ids, [(header_id, "") for header_id in header_ids], paths, [""] * len(images)
    ).patient.tolist()


@pytest.mark.parametrize(
    "spellings",
    [
        ["Müller^Zoé", "Mu\u0308ller^Zoe\u0301", "MÜLLER^ZOÉ^^^", "Müller^Zoé^=", "\u200eMüller^Zoé "],
        ["Yamada^Tarou=山田^太郎", "Yamada^Tarou^^=山田^太郎^^="],
        ["7", "007", "7.0", "7,00", "\uff17"],
        ["K 7", "k\xa07"],
    ],
)
def test_equivalent_ids_are_equal(spellings):
    [patient_id] = set(map(normalize_patient_id, spellings))
    assert patient_id


def test_distinct_ids_stay_distinct():
    ids = ["1", "1,000", "1.000", "1.1", "1.10", "10", "1e3", "A^B", "A^^B", "AB", "Weiß", "Weiss", "Zoé", "Zoe"]
    assert len(set(map(normalize_patient_id, ids))) == len(ids)


@pytest.mark.parametrize(
    ("images", "expected"),
    [
        ([",K1,patient1", ",,patient1", ",K2,patient2"], "112"),
        (["a,K1,", ",K1,", ",K2,"], "112"),
        (["a,,patient1", ",K1,patient1", ",K1,", ",K2,"], "1112"),
        (["k1,,", ",K1,", ",K2,"], "112"),
        (["a,K1,patient1", "a,K2,patient1", ",,patient1"], "111"),
        (["1,2,", "2,9,", ",1,"], "123"),  # the two sources number the patients differently
        (["a,K1,", "b,K1,", "c,K2,"], "123"),
        ([",K1,a/patient1", ",K2,b/patient1"], "12"),
        (["a,,patient1", ",K1,patient1", ",K1,patient2", "b,,patient2", ",K2,"], "11123"),
    ],
)
def test_sources_are_joined_unless_an_earlier_one_disagrees(images, expected):
    assert get_patients(*images) == list(expected)


@pytest.mark.parametrize("seed", range(20))
def test_table_ids_are_never_merged_or_separated(seed):
    rng = random.Random(seed)
    table_ids = rng.choices(["", "", *"12345"], k=15)
    images = [f"{name},{rng.choice(['', *'123456789'])},patient{rng.randrange(9)}" for name in table_ids]
    pairs = {(name, patient) for name, patient in zip(table_ids, get_patients(*images), strict=True) if name}
    assert len(pairs) == len({name for name, _ in pairs}) == len({patient for _, patient in pairs})


@pytest.mark.parametrize(
    ("headers", "expected"),
    [
        ([("K1", "Doe^Jo"), ("", "DOE^JO^"), ("K2", "Roe^Al")], "112"),
        ([("anon", "Doe^Jo"), ("K1", "Doe^Jo"), ("K1", "Roe^Jo"), ("", "Roe^Jo"), ("K2", "")], "11112"),
        ([("K1", "Doe^Jo"), ("K2", "Doe^Jo"), ("", "Doe^Jo"), ("", "Doe^Jo")], "1233"),
        ([("K1", "Anonymous"), ("", "Anonymous"), ("K2", ""), ("", "")], "1234"),
    ],
)
def test_name_without_id_is_linked_only_if_it_has_exactly_one_id(headers, expected):
    blanks = [""] * len(headers)
    assert assign_patients(blanks, headers, blanks, blanks).patient.tolist() == list(expected)
