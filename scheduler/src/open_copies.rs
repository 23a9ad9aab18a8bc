//! The copies that a worker has planned, until its driver reports their end.

use rustc_hash::{FxHashMap, FxHashSet};

use crate::copy::{BlockCopy, BlockKind, CacheCopy, CopyId, CopyKind, CopyPlan, Tier};
use crate::cost::Chunk;
use crate::kv_cache::GpuBlock;
use crate::request::RequestIndex;
use crate::units::RequestId;

/// When a copy from the GPU may begin.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Begin {
    BeforeBatch,
    AfterBatch,
}

pub(crate) struct OpenCopy {
    pub(crate) request: RequestId,
    pub(crate) blocks: Vec<BlockCopy>,
    /// For a copy to the GPU, the request whose blocks it writes.
    pub(crate) receiver: Option<RequestIndex>,
    /// For a store, the blocks that go on to the storage tier afterwards.
    pub(crate) spill: Vec<BlockCopy>,
    is_flushed: bool,
}

#[derive(Default)]
pub(crate) struct OpenCopies {
    open: FxHashMap<CopyId, OpenCopy>,
    /// The open copies that read each block of the GPU. They do not hold it.
    readers: FxHashMap<GpuBlock, Vec<CopyId>>,
    has_state_pool: bool,
    num_planned: u64,
    /// What the driver has yet to take.
    pub(crate) plan: Option<Box<CopyPlan>>,
}

impl OpenCopies {
    pub(crate) fn new(has_state_pool: bool) -> Self {
        Self {
            has_state_pool,
            ..Self::default()
        }
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.open.is_empty()
    }

    pub(crate) fn contains(&self, id: CopyId) -> bool {
        self.open.contains_key(&id)
    }

    /// The blocks of every open copy and of the spills that will follow.
    pub(crate) fn blocks(&self) -> impl Iterator<Item = &BlockCopy> {
        let copies = self.open.values();
        copies.flat_map(|copy| copy.blocks.iter().chain(&copy.spill))
    }

    /// Plans a copy to a lower tier, which a `spill` follows if that has any blocks.
    pub(crate) fn start_saving(
        &mut self,
        kind: CopyKind,
        request: RequestId,
        blocks: Vec<BlockCopy>,
        spill: Vec<BlockCopy>,
        begin: Begin,
    ) -> CopyId {
        let (copy, open) = self.start(kind, request, blocks);
        open.spill = spill;
        let id = copy.id;
        for block in &copy.blocks {
            if let Some(source) = self.gpu_source(block) {
                self.readers.entry(source).or_default().push(id);
            }
        }
        let plan = self.plan.get_or_insert_default();
        match begin {
            Begin::BeforeBatch => plan.before_batch.push(copy),
            Begin::AfterBatch => plan.after_batch.push(copy),
        }
        id
    }

    /// Plans a copy to the blocks of `receiver`.
    pub(crate) fn start_loading(
        &mut self,
        kind: CopyKind,
        request: RequestId,
        blocks: Vec<BlockCopy>,
        receiver: RequestIndex,
        spares: Chunk,
    ) {
        let (mut copy, open) = self.start(kind, request, blocks);
        open.receiver = Some(receiver);
        copy.spares = Some(spares);
        self.plan.get_or_insert_default().loads.push(copy);
    }

    fn start(
        &mut self,
        kind: CopyKind,
        request: RequestId,
        blocks: Vec<BlockCopy>,
    ) -> (CacheCopy, &mut OpenCopy) {
        let id = CopyId(self.num_planned);
        self.num_planned += 1;
        let open = self.open.entry(id).or_insert(OpenCopy {
            request,
            blocks: blocks.clone(),
            receiver: None,
            spill: Vec::new(),
            is_flushed: false,
        });
        let copy = CacheCopy {
            id,
            kind,
            request,
            spares: None,
            blocks,
        };
        (copy, open)
    }

    /// Makes the step that is being planned wait for a copy, unless an earlier one has.
    pub(crate) fn flush(&mut self, id: CopyId) {
        if let Some(copy) = self.open.get_mut(&id)
            && !copy.is_flushed
        {
            copy.is_flushed = true;
            self.plan.get_or_insert_default().flushed.push(id);
        }
    }

    pub(crate) fn flush_readers(&mut self, block: GpuBlock) {
        for id in self.readers.get(&block).cloned().unwrap_or_default() {
            self.flush(id);
        }
    }

    pub(crate) fn flush_if_it_reads(&mut self, id: CopyId, blocks: &FxHashSet<GpuBlock>) {
        let copied = self.open.get(&id).into_iter().flat_map(|copy| &copy.blocks);
        let mut sources = copied.filter_map(|block| self.gpu_source(block));
        if sources.any(|source| blocks.contains(&source)) {
            self.flush(id);
        }
    }

    /// Closes a copy. `None` if it is not open.
    pub(crate) fn finish(&mut self, id: CopyId) -> Option<OpenCopy> {
        let copy = self.open.remove(&id)?;
        for block in &copy.blocks {
            if let Some(source) = self.gpu_source(block)
                && let Some(readers) = self.readers.get_mut(&source)
            {
                readers.retain(|&reader| reader != id);
                if readers.is_empty() {
                    self.readers.remove(&source);
                }
            }
        }
        Some(copy)
    }

    fn gpu_source(&self, block: &BlockCopy) -> Option<GpuBlock> {
        (block.from.tier == Tier::Gpu).then_some(GpuBlock {
            is_in_state_pool: self.has_state_pool && block.kind == BlockKind::State,
            id: block.from.block,
        })
    }
}
