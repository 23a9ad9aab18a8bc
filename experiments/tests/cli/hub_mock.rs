//! A hub with one repository, which answers as Hugging Face or as a mirror does, and fails as a test asks.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::{Arc, Mutex, MutexGuard};

use super::mock_server::{self, Delivery, Request, Response};
use super::real::checkpoint;

pub(super) const ID: &str = "org/model";
/// What the repository was called before.
pub(super) const OLD_ID: &str = "org/old-name";
pub(super) const WEIGHTS: &str = "model.safetensors";
/// Each commit has the files of another checkpoint, so that a mixture of the two cannot run.
pub(super) const FIRST: &str = "1111111111111111111111111111111111111111";
pub(super) const SECOND: &str = "2222222222222222222222222222222222222222";
pub(super) const SHARDED: &str = "3333333333333333333333333333333333333333";

pub(super) fn checkpoint_at(commit: &str) -> String {
    checkpoint(match commit {
        FIRST => "qwen3",
        SECOND => "llama",
        _ => "moe-fp8",
    })
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Style {
    /// Redirects every file, the weights to another host, and gives the reason for each error.
    HuggingFace,
    /// Has only `/resolve/`, and gives bare statuses.
    Mirror,
}

#[derive(Clone, Copy)]
pub(super) enum Fault {
    Status(u16),
    Deliver(Delivery),
    /// The whole file comes, whatever range was asked for.
    IgnoreRange,
    /// `main` moves to the second commit once the request is answered.
    MoveBranch,
}

/// A fault for the next few requests with a method, for a file whose name ends so.
struct PlannedFault {
    method: &'static str,
    file: &'static str,
    fault: Fault,
    times: usize,
}

pub(super) struct State {
    style: Style,
    storage_url: String,
    pub(super) branches: BTreeMap<&'static str, &'static str>,
    /// Those that every commit has beside its checkpoint's.
    pub(super) small_files: BTreeMap<&'static str, String>,
    /// The token without which the repository is not shown.
    pub(super) token: Option<&'static str>,
    faults: Vec<PlannedFault>,
    pub(super) requests: Vec<Request>,
}

pub(super) struct Hub {
    pub(super) url: String,
    state: Arc<Mutex<State>>,
}

impl Hub {
    pub(super) fn start(style: Style) -> Self {
        let state = Arc::new(Mutex::new(State {
            style,
            storage_url: String::new(),
            branches: BTreeMap::from([("main", FIRST)]),
            small_files: BTreeMap::new(),
            token: None,
            faults: Vec::new(),
            requests: Vec::new(),
        }));
        let start_host = || {
            let state = state.clone();
            mock_server::start(move |request| state.lock().unwrap().answer(request))
        };
        let url = start_host();
        state.lock().unwrap().storage_url = start_host();
        Self { url, state }
    }

    pub(super) fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    /// Faults for the same request take their turns in the order in which they are planned.
    pub(super) fn plan(
        &self,
        method: &'static str,
        file: &'static str,
        fault: Fault,
        times: usize,
    ) {
        self.state().faults.push(PlannedFault {
            method,
            file,
            fault,
            times,
        });
    }

    pub(super) fn heal(&self) {
        self.state().faults.clear();
    }

    /// The requests since the last call.
    pub(super) fn take_requests(&self) -> Vec<Request> {
        std::mem::take(&mut self.state().requests)
    }
}

pub(super) fn etag_of(content: &[u8]) -> String {
    let mut hasher = DefaultHasher::new();
    content.hash(&mut hasher);
    format!("{:016x}", hasher.finish())
}

impl State {
    fn answer(&mut self, request: &Request) -> Response {
        self.requests.push(request.clone());
        let mut request = request.clone();
        let fault = self.take_fault(&request);
        if let Some(Fault::IgnoreRange) = fault {
            request.headers.remove("range");
        }
        let mut response = self.sound_answer(&request);
        match fault {
            Some(Fault::Status(status)) => {
                response = Response::new(status, "").with("retry-after", 0)
            }
            Some(Fault::Deliver(delivery)) => response.delivery = delivery,
            Some(Fault::MoveBranch) => drop(self.branches.insert("main", SECOND)),
            Some(Fault::IgnoreRange) | None => {}
        }
        response
    }

    fn take_fault(&mut self, request: &Request) -> Option<Fault> {
        let applies = |planned: &&mut PlannedFault| {
            planned.times > 0
                && planned.method == request.method
                && request.path.ends_with(planned.file)
        };
        let planned = self.faults.iter_mut().find(applies)?;
        planned.times -= 1;
        Some(planned.fault)
    }

    fn sound_answer(&self, request: &Request) -> Response {
        let parts = Vec::from_iter(request.path.split('/').skip(1));
        if let ["storage", commit, file] = parts[..] {
            return content(request, self.file(commit, file).unwrap());
        }
        let sent = request.headers.get("authorization");
        if self
            .token
            .is_some_and(|token| sent != Some(&format!("Bearer {token}")))
        {
            return Response::new(401, "");
        }
        match parts[..] {
            ["api", "resolve-cache", commit, ref file @ ..] => {
                content(request, self.file(commit, &file.join("/")).unwrap())
            }
            ["org", "model", "resolve", revision, ref file @ ..] => {
                self.resolve(request, revision, &file.join("/"))
            }
            ["org", "old-name", ..] => redirect(307, request.path.replace(OLD_ID, ID)),
            _ if self.style == Style::Mirror => Response::new(403, ""),
            _ => Response::new(401, ""),
        }
    }

    fn resolve(&self, request: &Request, revision: &str, file: &str) -> Response {
        let named = self.branches.get(revision.replace("%2F", "/").as_str());
        let commits = [FIRST, SECOND, SHARDED];
        let Some(commit) = named.or(commits.iter().find(|commit| **commit == revision)) else {
            return self.not_found("RevisionNotFound");
        };
        let Some(bytes) = self.file(commit, file) else {
            return self.not_found("EntryNotFound");
        };
        let etag = format!("\"{}\"", etag_of(&bytes));
        let response = match self.style {
            Style::Mirror if request.method == "GET" => return content(request, bytes),
            Style::Mirror => content(request, bytes).with("etag", etag),
            Style::HuggingFace if file.ends_with(".safetensors") => {
                redirect(302, format!("{}/storage/{commit}/{file}", self.storage_url))
                    .with("x-linked-etag", etag)
                    .with("x-linked-size", bytes.len())
            }
            Style::HuggingFace => redirect(307, format!("/api/resolve-cache/{commit}/{file}"))
                .with("x-linked-etag", etag),
        };
        response.with("x-repo-commit", commit)
    }

    fn not_found(&self, code: &str) -> Response {
        match self.style {
            Style::HuggingFace => Response::new(404, "").with("x-error-code", code),
            Style::Mirror => Response::new(404, ""),
        }
    }

    fn file(&self, commit: &str, name: &str) -> Option<Vec<u8>> {
        match self.small_files.get(name) {
            Some(text) => Some(text.clone().into()),
            None => std::fs::read(format!("{}/{name}", checkpoint_at(commit))).ok(),
        }
    }
}

fn redirect(status: u16, location: String) -> Response {
    Response::new(status, "See elsewhere").with("location", location)
}

/// Where the range that is asked for begins.
pub(super) fn offset_of(request: &Request) -> Option<usize> {
    let range = request.headers.get("range")?;
    range
        .strip_prefix("bytes=")?
        .strip_suffix('-')?
        .parse()
        .ok()
}

fn content(request: &Request, bytes: Vec<u8>) -> Response {
    let len = bytes.len();
    match offset_of(request) {
        None => Response::new(200, bytes),
        Some(offset) if offset >= len => Response::new(416, ""),
        Some(offset) => Response::new(206, &bytes[offset..])
            .with("content-range", format!("bytes {offset}-{}/{len}", len - 1)),
    }
}
