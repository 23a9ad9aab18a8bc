//! A backend that runs some calls with a user's kernels, and leaves the rest to another.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use twinfer_model::Bytes;
use twinfer_model::backend::{
    AbortHandle, Backend, BackendInfo, Buffer, BufferAddress, Call, ExtendedCall, Graph,
    HostMatrix, Matrix, QuantizedMatrix, Result, lower,
};

/// Kernels for some calls. They work on the buffers of a *base* backend, which runs all other calls. Each rank has an
/// override of its own.
pub trait Override: Send {
    /// Sees weights as they are loaded, to keep a copy of those that it needs. Calls name them by `matrix`.
    fn load(&mut self, _matrix: Matrix, _weights: &HostMatrix) -> Result<()> {
        Ok(())
    }

    /// The same for quantised weights. Returns whether it can read them. If not, as by default, it is not asked about
    /// the calls that name them.
    fn load_quantized(&mut self, _matrix: Matrix, _weights: &Arc<QuantizedMatrix>) -> Result<bool> {
        Ok(false)
    }

    /// Whether it runs this call. It is asked once for a call of a graph, when that is captured. It is not asked about
    /// an all-reduce that goes through the host.
    fn takes(&self, call: &Call) -> bool;

    /// Runs a call that it takes. [`read_rows`](super::read_rows) and [`write_rows`](super::write_rows) reach the
    /// call's activations, and `base` may also be given calls to run. When a graph is replayed, the call is as it was
    /// captured, so the lengths of contexts must be read from its tables.
    fn run(&mut self, call: &Call, base: &mut dyn Backend) -> Result<()>;
}

/// A base backend under an [`Override`].
///
/// Each run of calls between those that the override takes goes to the base as one list, so the base can still fuse
/// them, and becomes one graph. The override's calls are timed by the host's clock, with their copies.
pub struct Overridden {
    base: Box<dyn Backend>,
    own: Box<dyn Override>,
    /// The ids of the quantised matrices that only the base can read.
    left_to_base: HashSet<usize>,
    /// What follows the name of the device.
    note: String,
    graphs: Vec<Vec<GraphPiece>>,
    /// Reading it waits for the base's work.
    fence: Buffer,
}

/// A part of a list of calls.
enum Piece<'a> {
    Base(&'a [Call]),
    Own(&'a Call),
}

enum GraphPiece {
    Base(Graph),
    Own(Box<Call>),
}

struct NoCalls;

impl Override for NoCalls {
    fn takes(&self, _: &Call) -> bool {
        false
    }

    fn run(&mut self, call: &Call, base: &mut dyn Backend) -> Result<()> {
        base.run(&[*call])
    }
}

impl Overridden {
    /// Results name the base's device, and after it the override by `name`.
    pub fn new(name: &str, base: Box<dyn Backend>, own: Box<dyn Override>) -> Result<Self> {
        Self::with_note(format!("overridden by `{name}`"), base, own)
    }

    /// `base` as it is, but for a `note` after the name of its device.
    pub(super) fn only_noted(note: String, base: Box<dyn Backend>) -> Result<Self> {
        Self::with_note(note, base, Box::new(NoCalls))
    }

    fn with_note(note: String, mut base: Box<dyn Backend>, own: Box<dyn Override>) -> Result<Self> {
        Ok(Self {
            fence: base.alloc(size_of::<u32>())?,
            base,
            own,
            left_to_base: HashSet::new(),
            note,
            graphs: Vec::new(),
        })
    }

    fn is_own(&self, call: &Call) -> bool {
        let is_readable = |matrix: &Matrix| !self.left_to_base.contains(&matrix.id);
        let can_read_weights = match call {
            Call::Embed(embed) => is_readable(&embed.table),
            Call::Gemm(gemm) => is_readable(&gemm.weights),
            Call::Experts(experts) => is_readable(&experts.gate_up) && is_readable(&experts.down),
            _ => true,
        };
        can_read_weights && self.own.takes(call)
    }

    fn pieces<'a>(&self, calls: &'a [Call]) -> Vec<Piece<'a>> {
        let mut pieces = Vec::new();
        let mut rest = calls;
        while let Some(taken) = rest.iter().position(|call| self.is_own(call)) {
            if taken > 0 {
                pieces.push(Piece::Base(&rest[..taken]));
            }
            pieces.push(Piece::Own(&rest[taken]));
            rest = &rest[taken + 1..];
        }
        if !rest.is_empty() {
            pieces.push(Piece::Base(rest));
        }
        pieces
    }

    fn wait(&mut self) -> Result<()> {
        self.base.read(self.fence, 0, &mut [0; size_of::<u32>()])
    }

    fn time_own(&mut self, call: &Call) -> Result<Duration> {
        self.wait()?;
        let start = Instant::now();
        self.own.run(call, &mut *self.base)?;
        self.wait()?;
        Ok(start.elapsed())
    }
}

// A method that was left to its default would silently not reach the base.
#[warn(clippy::missing_trait_methods)]
impl Backend for Overridden {
    fn info(&self) -> BackendInfo {
        let mut info = self.base.info();
        info.device = format!("{}, {}", info.device, self.note);
        info
    }

    fn alloc(&mut self, bytes: usize) -> Result<Buffer> {
        self.base.alloc(bytes)
    }

    fn alloc_temporary(&mut self, bytes: usize) -> Result<Buffer> {
        self.base.alloc_temporary(bytes)
    }

    fn load(&mut self, weights: &HostMatrix) -> Result<Matrix> {
        let matrix = self.base.load(weights)?;
        self.own.load(matrix, weights)?;
        Ok(matrix)
    }

    fn load_quantized(&mut self, weights: &Arc<QuantizedMatrix>) -> Result<Matrix> {
        let matrix = self.base.load_quantized(weights)?;
        if !self.own.load_quantized(matrix, weights)? {
            self.left_to_base.insert(matrix.id);
        }
        Ok(matrix)
    }

    fn reads_quantized(&self) -> bool {
        self.base.reads_quantized()
    }

    fn write_at(&mut self, buffer: Buffer, offset: usize, bytes: &[u8]) -> Result<()> {
        self.base.write_at(buffer, offset, bytes)
    }

    fn read(&mut self, buffer: Buffer, offset: usize, bytes: &mut [u8]) -> Result<()> {
        self.base.read(buffer, offset, bytes)
    }

    fn run(&mut self, calls: &[Call]) -> Result<()> {
        for piece in self.pieces(calls) {
            match piece {
                Piece::Base(calls) => self.base.run(calls)?,
                Piece::Own(call) => self.own.run(call, &mut *self.base)?,
            }
        }
        Ok(())
    }

    /// It is done with plain calls if the override takes one of those.
    fn run_extended(&mut self, call: &ExtendedCall) -> Result<()> {
        match call {
            ExtendedCall::BestLogit(best) if self.own.takes(&best.argmax()) => lower(self, call),
            _ => self.base.run_extended(call),
        }
    }

    fn warm_up(&mut self, steps: &[Vec<Call>]) -> Result<()> {
        let mut lists = Vec::new();
        for piece in steps.iter().flat_map(|calls| self.pieces(calls)) {
            if let Piece::Base(calls) = piece {
                lists.push(calls.to_vec());
            }
        }
        self.base.warm_up(&lists)
    }

    fn time(&mut self, calls: &[Call]) -> Result<Duration> {
        let mut total = Duration::ZERO;
        for piece in self.pieces(calls) {
            total += match piece {
                Piece::Base(calls) => self.base.time(calls)?,
                Piece::Own(call) => self.time_own(call)?,
            };
        }
        Ok(total)
    }

    fn capture(&mut self, calls: &[Call]) -> Result<Graph> {
        let mut pieces = Vec::new();
        for piece in self.pieces(calls) {
            pieces.push(match piece {
                Piece::Base(calls) => GraphPiece::Base(self.base.capture(calls)?),
                Piece::Own(call) => GraphPiece::Own(Box::new(*call)),
            });
        }
        self.graphs.push(pieces);
        Ok(Graph(self.graphs.len() - 1))
    }

    fn replay(&mut self, graph: Graph) -> Result<()> {
        for piece in &self.graphs[graph.0] {
            match piece {
                GraphPiece::Base(graph) => self.base.replay(*graph)?,
                GraphPiece::Own(call) => self.own.run(call, &mut *self.base)?,
            }
        }
        Ok(())
    }

    fn address_of(&mut self, buffer: Buffer) -> Option<BufferAddress> {
        self.base.address_of(buffer)
    }

    fn free_memory(&mut self) -> Option<Bytes> {
        self.base.free_memory()
    }

    fn breaker(&self) -> Option<AbortHandle> {
        self.base.breaker()
    }

    fn write(&mut self, buffer: Buffer, bytes: &[u8]) -> Result<()> {
        self.base.write(buffer, bytes)
    }

    fn upload(&mut self, bytes: &[u8]) -> Result<Buffer> {
        self.base.upload(bytes)
    }
}
