//! A backend that notes what the engine asks of another.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex, MutexGuard};

use twinfer_model::backend::{
    AbortHandle, Backend, BackendInfo, Buffer, Call, Graph, HostMatrix, Matrix, Result, Rotary,
    TableWords,
};

/// What one or more spies have seen.
#[derive(Default)]
pub(crate) struct Sightings {
    /// The calls of each `run`.
    pub(crate) runs: Vec<Vec<Call>>,
    /// The calls of each graph that was replayed.
    pub(crate) replays: Vec<Vec<Call>>,
    /// Each block that a call was to write KV to, and whether two of its rows had the same slot there.
    pub(crate) written_blocks: BTreeMap<u32, bool>,
}

#[derive(Clone, Default)]
pub(crate) struct SpyLog(Arc<Mutex<Sightings>>);

impl SpyLog {
    pub(crate) fn get(&self) -> MutexGuard<'_, Sightings> {
        self.0.lock().unwrap()
    }

    pub(crate) fn spy_on(&self, inner: Box<dyn Backend>) -> Box<dyn Backend> {
        self.open(inner, None)
    }

    /// The spy stands in for a GPU: it has graphs, which are lists of calls.
    pub(crate) fn spy_with_graphs_on(&self, inner: Box<dyn Backend>) -> Box<dyn Backend> {
        self.open(inner, Some(Vec::new()))
    }

    fn open(&self, inner: Box<dyn Backend>, graphs: Option<Vec<Vec<Call>>>) -> Box<dyn Backend> {
        Box::new(Spy {
            inner,
            log: self.clone(),
            sizes: Vec::new(),
            graphs,
        })
    }
}

struct Spy {
    inner: Box<dyn Backend>,
    log: SpyLog,
    sizes: Vec<(Buffer, usize)>,
    graphs: Option<Vec<Vec<Call>>>,
}

/// The first call that writes KV. The others have the same tables.
fn first_kv_write(calls: &[Call]) -> Option<&Rotary> {
    calls.iter().find_map(|call| match call {
        Call::Rotary(rotary) => Some(rotary),
        _ => None,
    })
}

impl Spy {
    fn size_of(&self, buffer: Buffer) -> usize {
        self.sizes
            .iter()
            .find(|(each, _)| *each == buffer)
            .unwrap()
            .1
    }

    fn words(&mut self, buffer: Buffer) -> Vec<u32> {
        let mut words = vec![0; self.size_of(buffer) / size_of::<u32>()];
        self.inner
            .read(buffer, 0, bytemuck::cast_slice_mut(&mut words))
            .unwrap();
        words
    }

    fn note_kv_writes(&mut self, call: &Rotary) {
        let tables = call.part.tables;
        let contents = [tables.rows, tables.sequences, tables.blocks]
            .map(|buffer| (buffer, self.words(buffer)));
        let words_of = |buffer| &contents.iter().find(|(each, _)| *each == buffer).unwrap().1[..];
        let tables = TableWords::new(&tables, words_of);

        let block_size = call.cache.block_size;
        let mut slots = BTreeSet::new();
        let mut log = self.log.get();
        for row in call.part.rows() {
            let sequence = tables.sequence_of(row);
            let position = sequence.position(row);
            let block = sequence.blocks[position / block_size];
            let is_repeat = !slots.insert((block, position % block_size));
            *log.written_blocks.entry(block).or_default() |= is_repeat;
        }
    }

    /// All of a graph's padding is in block 0, which a CPU backend does not allow. So each padding sequence is moved
    /// to a block of its own at the end of the pool, which these tests do not reach.
    fn spread_padding(&mut self, call: &Rotary) {
        let mut spare_block = (self.size_of(call.cache.buffer) / call.cache.page_bytes) as u32;
        let mut blocks = self.words(call.part.tables.blocks);
        let padding = blocks.iter_mut().filter(|block| **block == 0);
        for block in padding.take(call.part.sequences().len()) {
            spare_block -= 1;
            *block = spare_block;
        }
        self.inner
            .write(call.part.tables.blocks, bytemuck::cast_slice(&blocks))
            .unwrap();
    }
}

impl Backend for Spy {
    fn info(&self) -> BackendInfo {
        let mut info = self.inner.info();
        info.captures = self.graphs.is_some();
        info
    }

    fn alloc(&mut self, bytes: usize) -> Result<Buffer> {
        let buffer = self.inner.alloc(bytes)?;
        self.sizes.push((buffer, bytes));
        Ok(buffer)
    }

    fn load(&mut self, matrix: &HostMatrix) -> Result<Matrix> {
        self.inner.load(matrix)
    }

    fn write_at(&mut self, buffer: Buffer, offset: usize, bytes: &[u8]) -> Result<()> {
        self.inner.write_at(buffer, offset, bytes)
    }

    fn read(&mut self, buffer: Buffer, offset: usize, bytes: &mut [u8]) -> Result<()> {
        self.inner.read(buffer, offset, bytes)
    }

    fn run(&mut self, calls: &[Call]) -> Result<()> {
        self.log.get().runs.push(calls.into());
        if let Some(call) = first_kv_write(calls) {
            self.note_kv_writes(call);
        }
        self.inner.run(calls)
    }

    fn capture(&mut self, calls: &[Call]) -> Result<Graph> {
        let graphs = self.graphs.as_mut().unwrap();
        graphs.push(calls.into());
        Ok(Graph(graphs.len() - 1))
    }

    fn replay(&mut self, graph: Graph) -> Result<()> {
        let calls = self.graphs.as_ref().unwrap()[graph.0].clone();
        self.log.get().replays.push(calls.clone());
        if let Some(call) = first_kv_write(&calls) {
            self.note_kv_writes(call);
            self.spread_padding(call);
        }
        self.inner.run(&calls)
    }

    fn breaker(&self) -> Option<AbortHandle> {
        self.inner.breaker()
    }
}
