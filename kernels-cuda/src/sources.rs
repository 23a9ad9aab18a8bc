//! The kernels' sources, which are embedded, and the modules that are made of them.

use std::fmt;

use crate::scan;

macro_rules! embed {
    ($($name:literal),*) => { [$(($name, include_str!(concat!("../kernels/", $name)))),*] };
}

/// The name and the text of each file in `kernels/`.
pub(crate) const FILES: &[(&str, &str)] = &embed![
    "arrivals.cuh",
    "attention_decode.cu",
    "attention_plain.cu",
    "attention_prefill.cu",
    "attention_wgmma.cu",
    "best_logit.cu",
    "blocks.cuh",
    "common.cuh",
    "conv.cu",
    "embed_blocks.cu",
    "emulator.h",
    "emulator_tma.h",
    "emulator_wgmma.h",
    "experts_down.cu",
    "flash.cuh",
    "gdn.cuh",
    "gdn_chunks.cuh",
    "gdn_decode.cu",
    "gdn_fused.cu",
    "gdn_prepare.cu",
    "gdn_recurrent.cuh",
    "gdn_scan.cu",
    "gemm.cu",
    "gemm.cuh",
    "gemm_plain.cu",
    "gemm_wgmma.cu",
    "norm.cuh",
    "numbers.cuh",
    "pointwise.cu",
    "prims.cuh",
    "quantize.cu",
    "quantize.cuh",
    "rotary.cu",
    "routing.cu",
    "softmax.cuh",
    "tma.cuh",
    "tower.cu",
    "tower_attention.cu",
    "warp.cuh",
    "wgmma.cuh"
];

/// A source file, specialised by macros.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Module {
    file: &'static str,
    macros: Vec<(&'static str, usize)>,
    /// The most dynamic shared memory of its kernels, which is the macro `SHARED_BYTES`.
    pub(crate) shared_bytes: usize,
}

impl fmt::Display for Module {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.file)?;
        for (name, value) in &self.macros {
            write!(f, " {name}={value}")?;
        }
        Ok(())
    }
}

impl Module {
    pub(crate) fn new(
        file: &'static str,
        macros: &[(&'static str, usize)],
        shared_bytes: usize,
    ) -> Self {
        Self {
            file,
            macros: macros.into(),
            shared_bytes,
        }
    }

    /// Whether it needs Hopper.
    pub fn has_wgmma(&self) -> bool {
        self.file.contains("wgmma")
    }

    pub(crate) fn file(&self) -> &'static str {
        self.file
    }

    /// The kernels that it defines. A user's file has at least these.
    pub(crate) fn kernels(&self) -> Vec<String> {
        scan::kernels(built_in_text(self.file).expect("every source is embedded"))
    }

    pub(crate) fn defines(&self) -> String {
        let mut text = String::new();
        for (name, value) in &self.macros {
            text += &format!("#define {name} {value}\n");
        }
        text + &format!("#define SHARED_BYTES {}\n", self.shared_bytes)
    }
}

pub(crate) fn built_in_text(name: &str) -> Option<&'static str> {
    let (_, text) = FILES.iter().find(|&&(file, _)| file == name)?;
    Some(text)
}
