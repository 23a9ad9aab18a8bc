//! Routed experts that stay in host memory. A second backend has their weights, and computes with them between two runs
//! of the device's calls.

use twinfer_model::backend::{Backend, Call, Experts, Matrix, Result, View, read_rows};
use twinfer_model::{Dtype, Shard};

use crate::piecewise::HostWork;

/// Calls name the host's matrices by their ids plus this, which sets them apart from the device's.
const FIRST_HOST_ID: usize = usize::MAX / 2;

/// How calls name a matrix that the host's backend has loaded.
pub(crate) fn named_as_hosts(matrix: Matrix) -> Matrix {
    Matrix {
        id: matrix.id + FIRST_HOST_ID,
        ..matrix
    }
}

/// The reverse of [`named_as_hosts`].
fn named_as_own(matrix: Matrix) -> Matrix {
    Matrix {
        id: matrix.id - FIRST_HOST_ID,
        ..matrix
    }
}

pub(crate) fn is_on_host(call: &Call) -> bool {
    matches!(call, Call::Experts(experts) if experts.down.id >= FIRST_HOST_ID)
}

/// The host's backend, with its copies of a call's activations.
pub(crate) struct HostExperts {
    backend: Box<dyn Backend>,
    x: View,
    logits: View,
    out: View,
}

impl HostExperts {
    /// For steps of up to `rows` tokens.
    pub(crate) fn new(mut backend: Box<dyn Backend>, shard: &Shard, rows: usize) -> Result<Self> {
        let activations = backend.info().activations;
        let mut view = |dtype: Dtype, width: usize| {
            let buffer = backend.alloc(rows * width * dtype.width());
            buffer.map(|buffer| View::new(buffer, dtype, width))
        };
        Ok(Self {
            x: view(activations, shard.model.hidden)?,
            logits: view(Dtype::F32, shard.moe.map_or(0, |moe| moe.experts))?,
            out: view(activations, shard.model.hidden)?,
            backend,
        })
    }
}

impl HostWork for HostExperts {
    fn takes(&self, call: &Call) -> bool {
        is_on_host(call)
    }

    fn run(&mut self, call: &Call, device: &mut dyn Backend) -> Result<()> {
        let &Call::Experts(call) = call else {
            unreachable!("it takes only experts");
        };
        let host = &mut *self.backend;
        copy_rows(device, call.x, host, self.x, call.rows)?;
        copy_rows(device, call.logits, host, self.logits, call.rows)?;
        host.run(&[Call::Experts(Experts {
            x: self.x,
            logits: self.logits,
            gate_up: named_as_own(call.gate_up),
            down: named_as_own(call.down),
            out: self.out,
            ..call
        })])?;
        copy_rows(host, self.out, device, call.out, call.rows)
    }
}

/// The rows of `to` follow each other from the start of their buffer, as those of every slot do.
fn copy_rows(
    source: &mut dyn Backend,
    from: View,
    target: &mut dyn Backend,
    to: View,
    rows: usize,
) -> Result<()> {
    let values = read_rows(source, from, rows)?;
    target.write(to.buffer, &to.dtype.encode(&values))
}
