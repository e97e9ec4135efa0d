//! The lists of English words that the search uses.

/// Words that say nothing about the subject of a text.
pub const STOP_WORDS: &str = "a about after all also am an and another any anything are aren as at be because been \
    before being both but by can cannot could d did didn do does doesn doing don during each either else everything \
    few for from had has have having he her here him his how i if in inside into is isn it its itself just ll m may \
    me might mine more most much must my no not of off on one only onto or other our out over own please re s shall \
    she should so some someone something such t than that the their them then there these they this those through to \
    too under up upon us using ve very via was we were what when where whether which while who whom whose why will \
    with within without won would you your";

/// Words with which people frame a question, and which its answer need not repeat.
pub const FRAMING: &str = "actually available best between check describe difference easy exactly exist explain find \
    get give go good happen kind know let like long look make many mean need often piece possible purpose put really \
    right say see simple take tell thing try use want way work";

/// Words that say what kind of thing a name is, as in "the with statement". They weigh less than the name.
pub const KINDS: &str = "clause command function keyword loop method module operator option statement";

/// Words that documents and questions use for one another.
pub const SYNONYMS: &[&str] = &[
    "get return obtain",
    "delete remove erase",
    "folder directory dir",
    "create make generate build construct",
    "run execute launch",
    "start begin launch",
    "stop terminate kill end",
    "pause sleep suspend wait",
    "error exception failure",
    "crash die dead fail kill",
    "survive recover resume",
    "catch handle",
    "throw raise",
    "argument parameter arg",
    "option flag setting",
    "config configuration configure setting",
    "change modify alter",
    "convert turn transform",
    "join concatenate combine merge",
    "show display print",
    "save store write",
    "read load parse",
    "fetch download retrieve",
    "pick choose select choice",
    "compute calculate",
    "check test verify",
    "big large size",
    "size length bytes kb mb gb kib mib gib",
    "biggest largest maximum max",
    "smallest minimum min",
    "limit maximum max",
    "fast quick speed",
    "dictionary dict",
    "string str",
    "item element entry",
    "regex regexp re",
    "document doc documentation",
    "allow permit",
    "keyword statement",
    "cost price fee",
];

/// Parts of a path that mark a record of changes, whose statements may be out of date.
pub const HISTORY_FILES: [&str; 6] = ["changelog", "changes.", "whatsnew", "news.", "release-notes", "release_notes"];
/// Words of a question that asks for such a record.
pub const HISTORY_WORDS: &str = "added changed changelog deprecated introduced new release removed version";

/// Openings of a passage that is such a record.
pub const HISTORY_NOTES: [&str; 3] = ["New in version", "Changed in version", "Deprecated since"];
/// Parts of a path that mark a text written to answer questions. It is preferred to a reference, which lists every
/// detail.
pub const GUIDE_FILES: [&str; 6] = ["faq", "glossary", "guide", "howto", "readme", "tutorial"];

/// Openings of a sentence that refers to the one before.
pub const BACK_REFERENCES: &str = "also but however instead it its otherwise such that these they this those thus";

/// Whether `word` is in a list of words with spaces between them, in any case.
pub fn is_listed(list: &str, word: &str) -> bool {
    list.split(' ').any(|known| known.eq_ignore_ascii_case(word))
}
