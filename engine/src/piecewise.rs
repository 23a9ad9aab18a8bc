//! A backend that leaves some calls to the host. The device cannot capture those, so each graph is in pieces.

use std::sync::Arc;
use std::time::{Duration, Instant};

use twinfer_model::Bytes;
use twinfer_model::backend::{
    AbortHandle, Backend, BackendInfo, Buffer, BufferAddress, Call, ExtendedCall, Graph,
    HostMatrix, Matrix, QuantizedMatrix, Result,
};

/// The calls that the host runs, on copies of the device's buffers.
pub(crate) trait HostWork: Send {
    fn takes(&self, call: &Call) -> bool;

    /// Runs a call that it takes.
    fn run(&mut self, call: &Call, device: &mut dyn Backend) -> Result<()>;

    /// What ends its wait for other ranks, if it has any.
    fn abort_handle(&self) -> Option<AbortHandle> {
        None
    }
}

pub(crate) struct Piecewise<H> {
    device: Box<dyn Backend>,
    host: H,
    graphs: Vec<Vec<GraphPiece>>,
}

/// The device's graph of the calls before one of the host's, if there are any, and that call.
struct GraphPiece {
    graph: Option<Graph>,
    on_host: Option<Call>,
}

impl<H: HostWork> Piecewise<H> {
    pub(crate) fn new(device: Box<dyn Backend>, host: H) -> Self {
        Self {
            device,
            host,
            graphs: Vec::new(),
        }
    }

    /// Each run of calls that the device does by itself, with the host's call that ends it. The last may have none.
    fn pieces<'a>(&self, calls: &'a [Call]) -> Vec<(&'a [Call], Option<&'a Call>)> {
        let split = |piece: &'a [Call]| match piece {
            [before @ .., last] if self.host.takes(last) => (before, Some(last)),
            _ => (piece, None),
        };
        let pieces = calls.split_inclusive(|call| self.host.takes(call));
        pieces.map(split).collect()
    }
}

impl<H: HostWork> Backend for Piecewise<H> {
    fn info(&self) -> BackendInfo {
        self.device.info()
    }

    fn alloc(&mut self, bytes: usize) -> Result<Buffer> {
        self.device.alloc(bytes)
    }

    fn alloc_temporary(&mut self, bytes: usize) -> Result<Buffer> {
        self.device.alloc_temporary(bytes)
    }

    fn load(&mut self, matrix: &HostMatrix) -> Result<Matrix> {
        self.device.load(matrix)
    }

    fn load_quantized(&mut self, matrix: &Arc<QuantizedMatrix>) -> Result<Matrix> {
        self.device.load_quantized(matrix)
    }

    fn reads_quantized(&self) -> bool {
        self.device.reads_quantized()
    }

    fn write_at(&mut self, buffer: Buffer, offset: usize, bytes: &[u8]) -> Result<()> {
        self.device.write_at(buffer, offset, bytes)
    }

    fn read(&mut self, buffer: Buffer, offset: usize, bytes: &mut [u8]) -> Result<()> {
        self.device.read(buffer, offset, bytes)
    }

    fn run(&mut self, calls: &[Call]) -> Result<()> {
        for (calls, on_host) in self.pieces(calls) {
            self.device.run(calls)?;
            if let Some(call) = on_host {
                self.host.run(call, &mut *self.device)?;
            }
        }
        Ok(())
    }

    fn run_extended(&mut self, call: &ExtendedCall) -> Result<()> {
        self.device.run_extended(call)
    }

    fn warm_up(&mut self, steps: &[Vec<Call>]) -> Result<()> {
        let pieces = steps.iter().flat_map(|calls| self.pieces(calls));
        let pieces: Vec<_> = pieces.map(|(calls, _)| calls.to_vec()).collect();
        self.device.warm_up(&pieces)
    }

    /// The host's calls are timed by its own clock, with their copies.
    fn time(&mut self, calls: &[Call]) -> Result<Duration> {
        let mut total = Duration::ZERO;
        for (calls, on_host) in self.pieces(calls) {
            if !calls.is_empty() {
                total += self.device.time(calls)?;
            }
            if let Some(call) = on_host {
                let start = Instant::now();
                self.host.run(call, &mut *self.device)?;
                total += start.elapsed();
            }
        }
        Ok(total)
    }

    fn capture(&mut self, calls: &[Call]) -> Result<Graph> {
        let mut pieces = Vec::new();
        for (calls, on_host) in self.pieces(calls) {
            let graph = match calls {
                [] => None,
                calls => Some(self.device.capture(calls)?),
            };
            let on_host = on_host.copied();
            pieces.push(GraphPiece { graph, on_host });
        }
        self.graphs.push(pieces);
        Ok(Graph(self.graphs.len() - 1))
    }

    fn replay(&mut self, graph: Graph) -> Result<()> {
        for piece in &self.graphs[graph.0] {
            if let Some(graph) = piece.graph {
                self.device.replay(graph)?;
            }
            if let Some(call) = &piece.on_host {
                self.host.run(call, &mut *self.device)?;
            }
        }
        Ok(())
    }

    fn address_of(&mut self, buffer: Buffer) -> Option<BufferAddress> {
        self.device.address_of(buffer)
    }

    fn free_memory(&mut self) -> Option<Bytes> {
        self.device.free_memory()
    }

    fn breaker(&self) -> Option<AbortHandle> {
        self.host.abort_handle().or_else(|| self.device.breaker())
    }
}
