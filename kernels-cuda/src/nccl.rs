//! All-reduces between the GPUs of one process, each driven by its own thread, as NCCL's user guide lays out under
//! "Creating a Communicator", "Thread Safety" and "Using NCCL with CUDA Graphs".

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use cudarc::driver::CudaStream;
use cudarc::nccl::{result, sys};
use twinfer_model::Dtype;
use twinfer_model::backend::{AbortHandle, BackendError, Collective, Result};

use crate::device::DeviceAllReduce;

struct Communicator(sys::ncclComm_t);

// SAFETY: any thread may use a communicator, one at a time, which the mutex around it sees to.
unsafe impl Send for Communicator {}

/// What the ranks share.
struct NcclGroup {
    /// One for each rank, until it is aborted or destroyed.
    communicators: Vec<Mutex<Option<Communicator>>>,
    is_aborted: AtomicBool,
}

impl NcclGroup {
    fn new(devices: &[i32]) -> Result<Self> {
        let mut handles = vec![std::ptr::null_mut(); devices.len()];
        let count = devices.len() as i32;
        // SAFETY: both arrays have one entry for each device.
        unsafe { result::comm_init_all(handles.as_mut_ptr(), count, devices.as_ptr()) }
            .map_err(fault)?;
        let communicators = handles
            .into_iter()
            .map(|handle| Mutex::new(Some(Communicator(handle))))
            .collect();
        Ok(Self {
            communicators,
            is_aborted: AtomicBool::new(false),
        })
    }

    fn take(&self, rank: usize) -> Option<Communicator> {
        self.communicators[rank].lock().ok()?.take()
    }

    /// An abort stops a rank's kernels at once, but may then wait for its graphs to go, so each has its own thread.
    fn abort(self: &Arc<Self>) {
        self.is_aborted.store(true, Ordering::SeqCst);
        for rank in 0..self.communicators.len() {
            let group = self.clone();
            std::thread::spawn(move || {
                if let Some(communicator) = group.take(rank) {
                    // SAFETY: the communicator has been taken, so nothing uses it again.
                    let _ = unsafe { result::comm_abort(communicator.0) };
                }
            });
        }
    }
}

/// One rank's end of a group.
pub(crate) struct NcclRank {
    group: Arc<NcclGroup>,
    rank: usize,
    stream: Arc<CudaStream>,
}

impl NcclRank {
    /// A rank for each stream's device.
    pub(crate) fn connect(streams: Vec<Arc<CudaStream>>) -> Result<Vec<Self>> {
        // SAFETY: this only tries to load the library.
        if !unsafe { sys::is_culib_present() } {
            let advice = "libnccl.so was not found; install NCCL 2, and link its libnccl.so.2 under that name in a folder on LD_LIBRARY_PATH";
            return Err(BackendError::Unavailable(advice.into()));
        }
        let devices: Vec<i32> = streams
            .iter()
            .map(|stream| stream.context().ordinal() as i32)
            .collect();
        let group = Arc::new(NcclGroup::new(&devices)?);
        tracing::info!(?devices, "connected the GPUs through NCCL");
        let ranks = streams.into_iter().enumerate().map(|(rank, stream)| Self {
            group: group.clone(),
            rank,
            stream,
        });
        Ok(ranks.collect())
    }

    pub(crate) fn ensure_not_aborted(&self) -> Result<()> {
        if self.group.is_aborted.load(Ordering::SeqCst) {
            return Err(BackendError::Abandoned);
        }
        Ok(())
    }
}

impl Collective<DeviceAllReduce> for NcclRank {
    /// Puts the all-reduce on the stream, or into the graph that the stream is capturing.
    fn all_reduce(&self, numbers: &mut DeviceAllReduce) -> Result<()> {
        self.ensure_not_aborted()?;
        let data_type = data_type(numbers.dtype)?;
        let guard = self.group.communicators[self.rank]
            .lock()
            .map_err(|_| BackendError::Abandoned)?;
        let communicator = guard.as_ref().ok_or(BackendError::Abandoned)?;
        // SAFETY: both ranges lie in buffers of the communicator's device, as does the stream, and the lock is held.
        let enqueued = unsafe {
            result::all_reduce(
                numbers.from.0 as _,
                numbers.to.0 as _,
                numbers.count,
                data_type,
                sys::ncclRedOp_t::ncclSum,
                communicator.0,
                self.stream.cu_stream().cast(),
            )
        };
        enqueued.map(drop).map_err(fault)
    }

    fn breaker(&self) -> AbortHandle {
        let group = self.group.clone();
        Arc::new(move || group.abort())
    }
}

impl Drop for NcclRank {
    fn drop(&mut self) {
        if self.ensure_not_aborted().is_ok()
            && let Some(communicator) = self.group.take(self.rank)
        {
            // SAFETY: the communicator has been taken, and its stream has been waited for.
            let _ = unsafe { result::comm_destroy(communicator.0) };
        }
    }
}

fn data_type(dtype: Dtype) -> Result<sys::ncclDataType_t> {
    match dtype {
        Dtype::F32 => Ok(sys::ncclDataType_t::ncclFloat32),
        Dtype::Bf16 => Ok(sys::ncclDataType_t::ncclBfloat16),
        other => Err(BackendError::Unsupported(format!(
            "there is no all-reduce in {other}"
        ))),
    }
}

fn fault(error: result::NcclError) -> BackendError {
    BackendError::Device(format!(
        "NCCL: {:?}; set NCCL_DEBUG=WARN to see why",
        error.0
    ))
}

#[cfg(test)]
mod tests {
    use super::sys::ncclDataType_t::{ncclBfloat16, ncclFloat32};
    use super::*;

    #[test]
    fn only_float32_and_bfloat16_are_summed() {
        assert_eq!(data_type(Dtype::F32).unwrap(), ncclFloat32);
        assert_eq!(data_type(Dtype::Bf16).unwrap(), ncclBfloat16);
        for dtype in [Dtype::E4m3, Dtype::E5m2] {
            let refusal = data_type(dtype).unwrap_err();
            assert!(matches!(refusal, BackendError::Unsupported(_)));
        }
    }
}
