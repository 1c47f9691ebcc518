"""Common English words, by which notes from another hospital are told from notes in another language."""

# Words that are also common in other European languages, such as "was", "patient" and "normal", are left out.
_WORDS = """
    about admitted after again all and any are arm back bed been before blood both breath but care chest clear
    complains continue cough could daily day days denies did discharge discharged does down during eye feels fell fever
    findings follow foot for found from given good had has have head heart her high him his history home hours improved
    injury into kidney knee left leg low lower lungs medications might mild months more morning nausea neck new night
    none not noted now off old only other out overnight pain presented presents pressure reports review
    reviewed right seen she should showed shows since skin sleep slept some started swelling symptoms taking than that
    the their then there they this today treatment unchanged until upper weeks well were when which while who with
    within without worse would wound year years yesterday
"""
ENGLISH_WORDS = _WORDS.split()
