"""What the titles of columns say about their content."""

import enum
import re

from polytag.data_processing.images.formats import ENDINGS, OTHER_ENDINGS
from polytag.data_processing.readers.text import header_key

# In order of preference. The last two also head much else.
NAME_HEADERS = (
    *("filename", "filepath", "imagepath", "imagefile", "imagename", "imagefilename", "file"),
    *("fname", "path", "image", "img", "imgname", "imgpath", "imageid", "imageindex", "photo"),
    *("picture", "url", "imgfile", "imgid", "imageurl", "filenames", "images", "name", "id"),
)
TAG_HEADERS = (
    *("tags", "labels", "label", "tag", "classes", "class", "categories", "category", "keywords"),
    *("findinglabels", "attributeids", "genres", "genre", "targets", "target"),
)
_PICTURE_ENDINGS = (*ENDINGS, *OTHER_ENDINGS)


class Topic(enum.Enum):
    TAGS = enum.auto()
    SPLIT = enum.auto()
    VALUE = enum.auto()  # A label's confidence.
    NEVER_A_CLASS = enum.auto()  # A count, an id or a source, even if it is only 0 and 1.
    FACT = enum.auto()  # No class, unless it is only 0 and 1: a "date" may be the fruit.
    NOTE = enum.auto()  # Free text, which holds the tags only if nothing else does.
    UNKNOWN = enum.auto()


_ONE_TAG = "label|tag|class|category|genre|keyword|choice|target|cls|taxonomy"
_SEVERAL_TAGS = "labels|tags|classes|categories|genres|keywords|choices|targets"
_OF_A_TAG = "names?|ids?|index|idx|indices|list|string|str|text|title|en|\\d+"
_ANNOTATOR = (
    "(annotator|labell?er|rater)( id| name| email)?|worker id"
    "|(labell?ed|annotated|completed) by( id)?"
)
_OF_TOOLS = ("_cls", "_media_type", "_rand", "$oid", "$date", "label_kind")  # Their bookkeeping.
# Each is matched with a title's words, joined by spaces. The first that fits counts.
_PATTERNS = {
    Topic.NEVER_A_CLASS: r"((n|num|nb|no of|number of|count|count of) .+|(.+ )?(count|counts|cnt))"
    r"|id|index|idx|unnamed \d+|row( id| number)?|(data |label |image )?(source|src|origin)"
    rf"|{_ANNOTATOR}|annotation id|(.+ )?shape attributes( .+)?",
    Topic.SPLIT: r"((data|dataset|train test|cv|k|official|eval|strat\w*) )?"
    r"(split|subset|partition|fold|kfold)( (id|name|type|set|index|\d+))?|ml use|(is|in|for) "
    r"(train|training|val|valid|validation|test|testing|holdout)( .+)?",
    Topic.VALUE: r"(.+ )?(confidence|conf|score|value|probability|prob|weight|certainty)s?"
    r"|present|presence",
    Topic.TAGS: rf"(.+ )?({_ONE_TAG}|{_SEVERAL_TAGS})( ({_OF_A_TAG}))*|(label|class|tag)name"
    r"|(label|tag) [a-z]|(.+ )?(objects?|annotations?|shapes|regions|detections|concepts|answers?) "
    r"names?|(.+ )?(region|file) attributes( .+)?",
    Topic.FACT: r"(.+ )?(id|uuid|hash|md 5|sha\w*|checksum|url|uri|link|path|file|filename|date|"
    r"time|timestamp|datetime|year|at|by|width|height|size|area|bytes|license|licence|author|"
    r"photographer|owner|user|username|bbox|box|boxes|points|segmentation|mask|embedding|"
    r"latitude|longitude|lat|lon|lng|version|index|agreement|key|"
    r"coordinates|polygon|rotation)|(date|time|bbox|is group) .+"
    r"|taken|created|updated|modified|camera|dataset|folder|format|channels|depth|total|sum|number"
    r"|[xy] ?(min|max|center|\d)?|(min|max|center) [xy]|left|top|right|bottom|[wh]|name|image"
    r"|(is )?(crowd|occluded|truncated|difficult|depiction|inside)|iscrowd|pose",
    Topic.NOTE: r"(.+ )?(notes?|comments?|remarks?|description|caption|text|prompt|title)",
}
_COMPILED = {topic: re.compile(pattern) for topic, pattern in _PATTERNS.items()}


def _words(title: str) -> str:
    """Those of "ImageID" are "image id", and those of "label_2" are "label 2"."""
    return " ".join(re.findall(r"[^\W\d_]+|\d+", re.sub("(?<=[a-z])(?=[A-Z])", " ", title))).lower()


def topic_of(title: str) -> Topic:
    if header_key(title) in TAG_HEADERS:
        return Topic.TAGS
    if title.rpartition(".")[2] in _OF_TOOLS:
        return Topic.NEVER_A_CLASS
    words = _words(title[:200])
    leaf = _words(title[:200].rpartition(".")[2])
    for topic, pattern in _COMPILED.items():
        if pattern.fullmatch(words) or pattern.fullmatch(leaf):
            return topic
    return Topic.UNKNOWN


def names_annotators(title: str) -> bool:
    return bool(re.fullmatch(_ANNOTATOR, _words(title[:200])))


def names_annotations(title: str) -> bool:
    """Says whether a column is blank for the tasks that nobody has done."""
    return bool(re.fullmatch("annotation id|.+ labels id", _words(title[:200])))


def expects_several(title: str) -> bool | None:
    """Whether a cell under this title holds several tags or one; None if it does not say."""
    words = _words(title)
    if re.search(rf"\b({_SEVERAL_TAGS}|names|ids|list|string)\b", words) or words == "target":
        return True
    return False if topic_of(title) is Topic.TAGS else None


def without_number(title: str) -> str:
    """What "label", "Label 2" and "label.1" have in common."""
    return re.sub(r"( \d+)+$| [a-z]$", "", _words(title))


def looks_like_image(name: str) -> bool:
    is_url = name.startswith(("http://", "https://", "gs://", "s3://"))
    return is_url or name.lower().endswith(_PICTURE_ENDINGS)
