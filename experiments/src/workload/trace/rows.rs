//! A trace as its file has it, before units and conversations are worked out.

use std::fmt;
use std::sync::Arc;

use crate::scenario::TimeUnit;
use crate::workload::request::UnsentRequest;

/// What files have in place of a first turn's parent.
const NO_PARENT: [&str; 5] = ["-1", "0", "none", "null", "nan"];

pub(super) struct FileRows {
    /// In the file's order. Their `due_s` is in the file's unit, and NaN for a row without a time.
    pub(super) requests: Vec<UnsentRequest>,
    /// Of the rows that have any, by their place in `requests`.
    pub(super) hash_ids: Vec<(usize, Arc<[u64]>)>,
    pub(super) links: Vec<(usize, Link)>,
    pub(super) unit: UnitOfTimes,
    pub(super) dialect: Dialect,
}

/// What a file says of the unit of its times.
#[derive(Clone, Copy)]
pub(super) enum UnitOfTimes {
    /// They are dates, now in seconds.
    Dates,
    /// The column's name, or the format that the names are from, leaves no doubt.
    Certain(TimeUnit),
    /// It is the likeliest for these names.
    Assumed(TimeUnit),
}

/// The formats that need more than their names.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Dialect {
    /// Every row has its whole prompt.
    Bailian,
    /// The `requests.csv` of a run: every row has its whole prompt and prefix, and times count from the run's start.
    OwnRun,
    Other,
}

/// Where a row is in its file.
#[derive(Clone, Copy)]
pub(super) enum Place {
    Line(u64),
    /// In a JSON array, which may be all on one line.
    Entry {
        line: u64,
        number: u64,
    },
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Line(line) => write!(f, "line {line}"),
            Self::Entry { line, number } => write!(f, "line {line}, entry {number}"),
        }
    }
}

/// A row's place in a conversation, as the file names it.
#[derive(Clone)]
pub(super) struct Link {
    pub(super) place: Place,
    pub(super) id: Option<String>,
    pub(super) parent: Option<String>,
    pub(super) conversation: Option<String>,
    pub(super) turn: Option<i64>,
}

impl Link {
    pub(super) fn names_a_parent(&self) -> bool {
        let parent = self.parent.as_deref().map(str::to_lowercase);
        parent.is_some_and(|parent| !NO_PARENT.contains(&parent.as_str()))
    }
}

impl FileRows {
    pub(super) fn new(unit: UnitOfTimes, dialect: Dialect) -> Self {
        Self {
            requests: Vec::new(),
            hash_ids: Vec::new(),
            links: Vec::new(),
            unit,
            dialect,
        }
    }

    pub(super) fn push(
        &mut self,
        mut request: UnsentRequest,
        hash_ids: Option<Vec<u64>>,
        link: Option<Link>,
    ) {
        let row = self.requests.len();
        request
            .details
            .take_if(|details| **details == Default::default());
        self.requests.push(request);
        self.hash_ids.extend(hash_ids.map(|ids| (row, ids.into())));
        self.links.extend(link.map(|link| (row, link)));
    }
}
