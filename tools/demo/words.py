"""Seeded raw material for conversations: phrasings, made-up names and texts."""

import random
import re
import string
import zlib

COMMON = """
the of and to a in is that it for you was with on as have but be they at one this from or had by not what all were we
when your can said there use an each which she do how their if will up other about out many then them these so some her
would make like him into time has look two more write go see number no way could people my than first water been call
who its now find long down day did get come made may part over new sound take only little work know place year live me
back give most very after thing our just name good sentence man think say great where help through much before line
right too mean old any same tell boy follow came want show also around form three small set put end does another well
large must big even such because turn here why ask went men read need land different home us move try kind hand picture
again change off play spell air away animal house point page letter mother answer found study still learn should world
high every near add food between own below country plant last school father keep tree never start city earth eye light
thought head under story saw left few while along might close something seem next hard open example begin life always
those both paper together got group often run important until children side feet car mile night walk white sea began
grow took river four carry state once book hear stop without second later miss idea enough eat face watch far really
almost let above girl sometimes mountain cut young talk soon list song being leave family quick brown fox jumps lazy dog
cat blue sky green red music code function program file error test data model language history science poem recipe game
money love friend computer python summer winter morning coffee bread garden window moon sun star planet population
capital president color weather don't it's I'm I am are hello best tall fast hot cold
""".split()
ONSETS = "b br c ch cl d dr f fl g gr h j k l m n p pl qu r s sh st t th tr v w x y z".split() + [""] * 4
VOWELS = "a e i o u a e i o ai ea ee ia ie oo ou y".split()
CODAS = "b ck d g l ll m n nd ng nt p r rg rk rt s ss st t x".split() + [""] * 18
FILLERS = """
the a is um just really actually exactly please me us so well number do does of to you out here
""".split()
UNUSUAL = "éèüöñçåøßãíÉ€°—’“”月井水日本語πλЖд🙂🌙"


def is_held_out(key: object) -> bool:
    """A tenth of all operands, texts and places are never trained on."""
    return zlib.crc32(str(key).lower().encode()) % 10 == 0


class Words(random.Random):
    def chance(self, probability: float) -> bool:
        return self.random() < probability

    def phrase(self, template: str, **fields: object) -> str:
        """Takes one side of each [a|b], innermost first, and fills in the fields."""
        while "[" in template:
            template = re.sub(r"\[([^][]*)\]", lambda choice: self.choice(choice[1].split("|")), template)
        return template.format(**fields)

    def invented(self) -> str:
        if self.chance(0.15):
            return "".join(self.choices(string.ascii_lowercase, k=self.randint(1, 8)))
        syllables = range(self.choice([1, 2, 2, 2, 3]))
        return "".join(self.choice(ONSETS) + self.choice(VOWELS) + self.choice(CODAS) for _ in syllables)

    def name(self) -> str:
        word = self.choice(COMMON) if self.chance(0.1) else self.invented()
        if self.chance(0.04):
            word += self.choice("éãüí") + self.choice(CODAS)
        first = self.choice(["New", "San", "Los", "St.", self.invented().title()]) + " " if self.chance(0.15) else ""
        return first + word.capitalize()

    def misspelt(self, name: str) -> str:
        """A name that starts or ends as a known one does."""
        cut = self.randint(2, max(2, len(name) - 2))
        return name[:cut] + self.invented() if self.chance(0.6) else self.invented().title() + name[cut:]

    def word(self) -> str:
        kind = self.random()
        if kind < 0.03:
            return str(self.randrange(10 ** self.randint(1, 5)))
        if kind < 0.04:
            return "".join(self.choices(string.punctuation + string.ascii_letters + UNUSUAL, k=self.randint(1, 4)))
        word = self.invented() if kind < 0.25 else self.choice(COMMON)
        return self.choices([word, word.capitalize(), word.upper()], [90, 9, 1])[0]

    def words(self, most: int) -> str:
        return " ".join(self.word() for _ in range(self.randint(1, most)))

    def text(self) -> str:
        """From one word to a paragraph."""
        text, clauses = "", [self.words(9)]
        for _ in range(self.choice([0, 0, 0, 0, 1, 1, 2, 4, 9])):
            # Clauses that start alike are the hardest to copy.
            earlier = self.choice(clauses).split()
            echo = earlier[: self.randint(1, len(earlier))] if self.chance(0.3) else []
            text += clauses[-1] + self.choice([" ", " ", ", ", ", ", ". ", ". ", "! ", "? ", "; ", ": ", " - ", ".\n"])
            clauses.append(" ".join([*echo, self.words(3 if echo else 9)]))
        text += clauses[-1]
        return (text[0].upper() + text[1:] if self.chance(0.6) else text) + self.choice(["", "", ".", ".", "!", "?"])

    def casually(self, question: str) -> str:
        """As people type: with or without capitals, a question mark, courtesies and words that say nothing."""
        if self.chance(0.2):
            words = question.split(" ")
            words.insert(self.randrange(len(words)), self.choice(FILLERS))
            question = " ".join(words)
        if self.chance(0.15):
            tail = "[for me|for me please|please|again|exactly|then|if you can|quickly|real quick|by the way|I wonder]"
            bare = question.rstrip("?.")
            question = f"{bare}{self.phrase(f'[ | |, ]{tail}')}{question[len(bare) :]}"
        if self.chance(0.12):
            lead = "[Please|Can you|Could you|Could you please|Would you|I need you to|Help me|Now|Let's|Just|I wonder]"
            question = f"{self.phrase(lead)} {question[0].lower()}{question[1:]}"
        if self.chance(0.2):
            question = question.rstrip("?.")
        if self.chance(0.2):
            lead = "[Hi!|Hello,|Hey,|OK.|Please:|Quick question:|One more thing.|Thanks.|Tell me:|Do you know:|So,]"
            question = f"{self.phrase(lead)} {question}"
        if self.chance(0.1):
            question += self.phrase("[ Thanks!| Thank you.| Please.| Be brief.|\n| ]")
        return question.lower() if self.chance(0.2) else question
