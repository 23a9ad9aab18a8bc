//! Single requests to the hub's `/resolve/` route, which is the one that every mirror has.

use std::time::Duration;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use ureq::http::{Response, StatusCode, Uri};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::typestate::WithoutBody;
use ureq::{Agent, Body, RequestBuilder};

use super::cache::is_hash;
use super::environment::Environment;
use super::is_file_name;
use super::retry::{Failure, Outlook};

const USER_AGENT: &str = concat!("twinfer/", env!("CARGO_PKG_VERSION"));
const MAX_CONNECT_TIME: Duration = Duration::from_secs(30);
const MAX_REDIRECTS: usize = 10;
const TOO_MANY_REDIRECTS: &str = "the redirects do not end";
/// What is escaped in one part of a URL's path.
const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');
/// Those that `huggingface_hub` tries again after.
const PASSING_STATUSES: [u16; 6] = [408, 429, 500, 502, 503, 504];

pub(super) struct Client {
    agent: Agent,
    id: String,
    pub(super) environment: Environment,
}

/// What the hub says of a file.
pub(super) struct Metadata {
    pub(super) commit: Option<String>,
    /// The name of its content.
    pub(super) etag: Option<String>,
    pub(super) size: Option<u64>,
}

/// What the hub has under a name.
pub(super) enum Entry {
    File(Metadata),
    /// A mirror gives no reason, so that the repository or the revision may be what it lacks.
    Absent {
        is_certain: bool,
    },
}

impl Client {
    pub(super) fn new(id: &str, environment: Environment) -> Self {
        let tls = TlsConfig::builder().root_certs(RootCerts::PlatformVerifier);
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .user_agent(USER_AGENT)
            // Sizes and ranges must be those of the file, and not of a compressed form.
            .accept_encoding("identity")
            .timeout_connect(Some(MAX_CONNECT_TIME))
            .http_status_as_error(false)
            // A redirect has headers that are needed, and decides whether the token goes along.
            .max_redirects(0);
        Self {
            agent: config.build().new_agent(),
            id: id.into(),
            environment,
        }
    }

    pub(super) fn entry(&self, revision: &str, file: &str) -> Result<Entry, Failure> {
        let mut url = self.url(revision, file);
        let mut commit = None;
        for _ in 0..MAX_REDIRECTS {
            let response = self.head(&url)?;
            commit = header(&response, "x-repo-commit")
                .map(String::from)
                .or(commit);
            let Some(target) = redirect_target(&url, &response) else {
                return self.final_entry(&url, &response, commit);
            };
            // The redirect to a large file's storage describes the file. The storage itself knows no commit.
            let leaves_the_hub = commit.is_some() && !self.is_hubs(&target);
            if leaves_the_hub || header(&response, "x-linked-etag").is_some() {
                return Ok(Entry::File(metadata(&response, commit)?));
            }
            url = target;
        }
        Err(Failure::lasting(TOO_MANY_REDIRECTS))
    }

    fn final_entry(
        &self,
        url: &str,
        response: &Response<Body>,
        commit: Option<String>,
    ) -> Result<Entry, Failure> {
        if response.status().is_success() {
            return Ok(Entry::File(metadata(response, commit)?));
        }
        match (response.status(), header(response, "x-error-code")) {
            (StatusCode::NOT_FOUND, None) => Ok(Entry::Absent { is_certain: false }),
            (_, Some("EntryNotFound")) => Ok(Entry::Absent { is_certain: true }),
            _ => Err(self.refusal(url, response)),
        }
    }

    /// Asks for a file from `offset` on. The answer is a success, or says that the file ends before `offset`.
    ///
    /// It always begins at the hub, since the address of a file's storage expires.
    pub(super) fn content(
        &self,
        commit: &str,
        file: &str,
        offset: u64,
    ) -> Result<Response<Body>, Failure> {
        let mut url = self.url(commit, file);
        for _ in 0..MAX_REDIRECTS {
            let response = self.get(&url, offset)?;
            let status = response.status();
            if status.is_success() || status == StatusCode::RANGE_NOT_SATISFIABLE {
                return Ok(response);
            }
            match redirect_target(&url, &response) {
                Some(target) => url = target,
                None => return Err(self.refusal(&url, &response)),
            }
        }
        Err(Failure::lasting(TOO_MANY_REDIRECTS))
    }

    fn head(&self, url: &str) -> Result<Response<Body>, ureq::Error> {
        let request = self.with_token(self.agent.head(url), url);
        let timeout = Some(self.environment.etag_timeout);
        request.config().timeout_global(timeout).build().call()
    }

    fn get(&self, url: &str, offset: u64) -> Result<Response<Body>, ureq::Error> {
        let mut request = self.with_token(self.agent.get(url), url);
        if offset > 0 {
            request = request.header("range", format!("bytes={offset}-"));
        }
        let silence = Some(self.environment.download_timeout);
        let config = request
            .config()
            .timeout_resolve(silence)
            .timeout_recv_response(silence)
            .timeout_per_read(silence)
            .timeout_per_write(silence);
        config.build().call()
    }

    fn url(&self, revision: &str, file: &str) -> String {
        let revision = utf8_percent_encode(revision, RESERVED);
        let encode = |part| utf8_percent_encode(part, RESERVED).to_string();
        let file = Vec::from_iter(file.split('/').map(encode)).join("/");
        let endpoint = &self.environment.endpoint;
        format!("{endpoint}/{}/resolve/{revision}/{file}", self.id)
    }

    fn with_token(
        &self,
        request: RequestBuilder<WithoutBody>,
        url: &str,
    ) -> RequestBuilder<WithoutBody> {
        match &self.environment.token {
            Some(token) if self.is_hubs(url) => {
                request.header("authorization", format!("Bearer {token}"))
            }
            _ => request,
        }
    }

    /// Whether it has the endpoint's scheme, host and port.
    fn is_hubs(&self, url: &str) -> bool {
        origin(url).is_some_and(|own| Some(own) == origin(&self.environment.endpoint))
    }

    fn refusal(&self, url: &str, response: &Response<Body>) -> Failure {
        let status = response.status();
        if PASSING_STATUSES.contains(&status.as_u16()) {
            let wait = number(response, "retry-after").map(Duration::from_secs);
            return Failure::new(Outlook::Passing(wait), status);
        }
        if !self.is_hubs(url) {
            return Failure::lasting(format!("{status}, from the host that it redirects to"));
        }
        let token_advice = match self.environment.token {
            Some(_) => "check that HF_TOKEN is valid and may read it",
            None => "set HF_TOKEN",
        };
        match (header(response, "x-error-code"), status) {
            (Some("RevisionNotFound"), _) => Failure::new(
                Outlook::Gone,
                "there is no such branch, tag or commit; check model.revision",
            ),
            (Some("GatedRepo"), _) => Failure::lasting(format!(
                "{status}; the model is gated, so accept its terms on its page, and {token_advice}"
            )),
            // The hub does not tell a private repository from one that does not exist.
            (Some("RepoNotFound"), _) | (_, StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN) => {
                Failure::lasting(format!(
                    "{status}; the name may be misspelt, or if the model is private or gated, {token_advice}"
                ))
            }
            _ => Failure::lasting(status),
        }
    }
}

pub(super) fn header<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

fn number(response: &Response<Body>, name: &str) -> Option<u64> {
    header(response, name)?.parse().ok()
}

fn metadata(response: &Response<Body>, commit: Option<String>) -> Result<Metadata, Failure> {
    let etag = header(response, "x-linked-etag").or(header(response, "etag"));
    let etag = etag.map(|etag| etag.trim_start_matches("W/").trim_matches('"'));
    let mut size = number(response, "x-linked-size");
    // A redirect's own length is that of its message.
    if response.status().is_success() {
        size = size.or(number(response, "content-length"));
    }
    // Both names become paths in the cache.
    if !commit.as_deref().is_none_or(is_hash) {
        return Err(Failure::lasting("the commit that it names is no hash"));
    }
    Ok(Metadata {
        commit,
        etag: etag.filter(|etag| is_file_name(etag)).map(String::from),
        // Some servers give every answer to HEAD a length of 0.
        size: size.filter(|&size| size > 0),
    })
}

fn redirect_target(url: &str, response: &Response<Body>) -> Option<String> {
    if !response.status().is_redirection() {
        return None;
    }
    resolved(url, header(response, "location")?)
}

/// The URL that `location` means on the page `base`. Dots in its path are left to the server.
fn resolved(base: &str, location: &str) -> Option<String> {
    if origin(location).is_some() {
        return Some(location.into());
    }
    let base: Uri = base.parse().ok()?;
    let scheme = base.scheme_str()?;
    let host = base.authority()?;
    let (folder, _file) = base.path().rsplit_once('/')?;
    Some(match location.as_bytes() {
        [b'/', b'/', ..] => format!("{scheme}:{location}"),
        [b'/', ..] => format!("{scheme}://{host}{location}"),
        _ => format!("{scheme}://{host}{folder}/{location}"),
    })
}

/// The scheme, the host and the port. `None` for a relative URL.
fn origin(url: &str) -> Option<(String, String, u16)> {
    const HTTP_PORT: u16 = 80;
    const HTTPS_PORT: u16 = 443;

    let url: Uri = url.parse().ok()?;
    let scheme = url.scheme_str()?.to_lowercase();
    let usual_port = if scheme == "https" {
        HTTPS_PORT
    } else {
        HTTP_PORT
    };
    let port = url.port_u16().unwrap_or(usual_port);
    Some((scheme, url.host()?.to_lowercase(), port))
}
