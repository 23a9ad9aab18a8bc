//! NIXL's agents, with its UCX back end. `without_nixl.rs` takes this file's place in a build without it.

use nixl_sys::{
    AgentConfig, MemType, MemoryRegion, NixlDescriptor, NixlError, RegistrationHandle,
    XferDescList, XferOp, XferRequest, XferStatus,
};
use twinfer_engine::{MemorySpan, PoolLayout, ReadPiece};

use super::key::random_id;

const BACK_END: &str = "UCX";
/// The progress thread wakes at each event, and otherwise after this long. With NIXL's default of 0 it would spin.
const PROGRESS_DELAY_MICROS: u64 = 100_000;

/// Why this program cannot use NIXL, if it cannot. Without the library, any call of it would abort the process.
pub fn check_nixl() -> Result<(), String> {
    if nixl_sys::is_stub() {
        return Err("libnixl_capi.so cannot be loaded; install NIXL, and add its folder to LD_LIBRARY_PATH, as docs/clusters.md says".into());
    }
    Ok(())
}

/// An agent that has a worker's pool registered. Once it has been dropped, none of its reads writes any more.
pub(crate) struct Agent {
    _registrations: Vec<RegistrationHandle>,
    agent: nixl_sys::Agent,
}

/// A batch of reads that has been posted.
pub(super) struct PostedRead(XferRequest);

impl Agent {
    /// Over TCP the owner of the memory has to answer each read, which a thread of NIXL's does.
    pub(super) fn to_be_read(pool: &PoolLayout, is_on_loopback: bool) -> Result<Self, String> {
        Self::new(pool, is_on_loopback, true)
    }

    /// It makes progress only while it is asked about its reads.
    pub(super) fn to_read(pool: &PoolLayout, is_on_loopback: bool) -> Result<Self, String> {
        Self::new(pool, is_on_loopback, false)
    }

    fn new(pool: &PoolLayout, is_on_loopback: bool, has_thread: bool) -> Result<Self, String> {
        check_nixl()?;
        let config = AgentConfig {
            enable_prog_thread: has_thread,
            pthr_delay_us: PROGRESS_DELAY_MICROS,
            ..AgentConfig::default()
        };
        let agent = nixl_sys::Agent::new_configured(&random_id(), &config);
        let agent = agent.map_err(failure("start"))?;
        open_back_end(&agent, is_on_loopback).map_err(failure(
            "open UCX, whose UCX_TLS and UCX_NET_DEVICES must name what this host has",
        ))?;
        let mut registrations = Vec::new();
        for buffer in pool.buffers() {
            let registration = agent.register_memory(&Region(buffer), None);
            registrations.push(registration.map_err(failure("register the pool"))?);
        }
        Ok(Self {
            _registrations: registrations,
            agent,
        })
    }

    /// What another agent needs in order to read from this one.
    pub(super) fn metadata(&self) -> Result<Vec<u8>, String> {
        let metadata = self.agent.get_local_md();
        metadata.map_err(failure("describe its agent"))
    }

    /// Returns the other agent's name.
    pub(super) fn connect(&self, metadata: &[u8]) -> Result<String, String> {
        let name = self.agent.load_remote_md(metadata);
        name.map_err(failure("connect"))
    }

    /// There is at least one piece.
    pub(super) fn post(&self, peer: &str, pieces: &[ReadPiece]) -> Result<PostedRead, String> {
        let post = || {
            let to = descriptors(pieces, |piece| piece.to)?;
            let from = descriptors(pieces, |piece| piece.from)?;
            let request = self
                .agent
                .create_xfer_req(XferOp::Read, &to, &from, peer, None)?;
            self.agent.post_xfer_req(&request, None)?;
            Ok(PostedRead(request))
        };
        post().map_err(failure("begin a read"))
    }

    pub(super) fn has_ended(&self, read: &PostedRead) -> Result<bool, String> {
        let status = self.agent.get_xfer_status(&read.0);
        Ok(status.map_err(failure("read"))? == XferStatus::Success)
    }
}

fn failure(action: &'static str) -> impl Fn(NixlError) -> String {
    move |cause| format!("NIXL cannot {action} ({cause})")
}

/// UCX listens on every network unless it is told otherwise, and asks for no key.
fn open_back_end(agent: &nixl_sys::Agent, is_on_loopback: bool) -> Result<(), NixlError> {
    let (_, mut parameters) = agent.get_plugin_params(BACK_END)?;
    if is_on_loopback && std::env::var_os("UCX_NET_DEVICES").is_none() {
        parameters.set("engine_config", "NET_DEVICES=lo")?;
    }
    agent.create_backend(BACK_END, &parameters).map(drop)
}

/// A pool is all in the host's memory, or all in GPUs'.
fn descriptors(
    pieces: &[ReadPiece],
    end: impl Fn(&ReadPiece) -> MemorySpan,
) -> Result<XferDescList<'static>, NixlError> {
    let mut list = XferDescList::new(Region(end(&pieces[0])).mem_type())?;
    for span in pieces.iter().map(end) {
        list.add_desc(span.start as usize, span.len, Region(span).device_id());
    }
    Ok(list)
}

#[derive(Debug)]
struct Region(MemorySpan);

impl MemoryRegion for Region {
    #[expect(
        unsafe_code,
        reason = "the trait asks for it, and nothing here follows the pointer"
    )]
    unsafe fn as_ptr(&self) -> *const u8 {
        self.0.start as *const u8
    }

    fn size(&self) -> usize {
        self.0.len
    }
}

impl NixlDescriptor for Region {
    fn mem_type(&self) -> MemType {
        match self.0.gpu {
            Some(_) => MemType::Vram,
            None => MemType::Dram,
        }
    }

    fn device_id(&self) -> u64 {
        self.0.gpu.unwrap_or(0).into()
    }
}
