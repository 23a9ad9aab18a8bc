//! Whole blocks of a rank's pool, to and from the host. Their bytes are in the pool's own layout, so only a rank with
//! the same shard can read them.

use twinfer_scheduler::BlockKind;

use crate::error::Result;
use crate::runner::Runner;

impl Runner {
    /// The block's pages, one after another.
    pub(crate) fn read_block(&mut self, kind: BlockKind, block: u32) -> Result<Vec<u8>> {
        let mut bytes = vec![0; self.pool.block_bytes(kind)];
        let pages = self.pool.pages(kind);
        for (&buffer, page) in pages.buffers.iter().zip(bytes.chunks_mut(pages.page_bytes)) {
            self.backend
                .read(buffer, block as usize * pages.page_bytes, page)?;
        }
        Ok(bytes)
    }

    pub(crate) fn write_block(&mut self, kind: BlockKind, block: u32, bytes: &[u8]) -> Result<()> {
        assert_eq!(
            bytes.len(),
            self.pool.block_bytes(kind),
            "a block is written as it was read"
        );
        let pages = self.pool.pages(kind);
        for (&buffer, page) in pages.buffers.iter().zip(bytes.chunks(pages.page_bytes)) {
            self.backend
                .write_at(buffer, block as usize * pages.page_bytes, page)?;
        }
        Ok(())
    }

    /// Copies the state of every GDN layer, given a block for each group. It goes through the host, because a backend
    /// has no copy within its device.
    pub(crate) fn copy_state(&mut self, from: &[u32], to: &[u32]) -> Result<()> {
        for (&from, &to) in from.iter().zip(to) {
            if from != to {
                let bytes = self.read_block(BlockKind::State, from)?;
                self.write_block(BlockKind::State, to, &bytes)?;
            }
        }
        Ok(())
    }

    /// Any read waits for all work.
    pub(crate) fn wait_for_device(&mut self) -> Result<()> {
        self.read_best_tokens(1).map(drop)
    }
}
