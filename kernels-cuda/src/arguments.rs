//! Kernel arguments, laid out as the structs of the same names in `kernels/`.

use twinfer_model::Dtype;

/// An address on the device; 0 is null.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Address(pub(crate) u64);

impl Address {
    pub(crate) fn plus(self, bytes: usize) -> Self {
        Self(self.0 + bytes as u64)
    }
}

/// The bytes of one argument, aligned as the widest field is.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Argument {
    pub(crate) words: [u64; 8],
    pub(crate) size: usize,
}

impl Argument {
    fn of(bytes: &[u8]) -> Self {
        let mut argument = Self {
            size: bytes.len(),
            ..Self::default()
        };
        bytemuck::bytes_of_mut(&mut argument.words)[..bytes.len()].copy_from_slice(bytes);
        argument
    }

    /// A struct. Those of the kernels put their wide fields first, so they have no padding.
    pub(crate) fn join(fields: &[Self]) -> Self {
        let mut whole = Self::default();
        for field in fields {
            bytemuck::bytes_of_mut(&mut whole.words)[whole.size..][..field.size]
                .copy_from_slice(&bytemuck::bytes_of(&field.words)[..field.size]);
            whole.size += field.size;
        }
        whole
    }
}

/// Converts each value to an [`Argument`].
macro_rules! arguments {
    ($($value:expr),* $(,)?) => { [$($crate::arguments::Argument::from($value)),*] };
}
pub(crate) use arguments;

impl From<Address> for Argument {
    fn from(address: Address) -> Self {
        Self::of(&address.0.to_le_bytes())
    }
}

/// An `int`.
impl From<usize> for Argument {
    fn from(value: usize) -> Self {
        Self::of(
            &i32::try_from(value)
                .expect("sizes fit in an int")
                .to_le_bytes(),
        )
    }
}

impl From<bool> for Argument {
    fn from(value: bool) -> Self {
        usize::from(value).into()
    }
}

impl From<f32> for Argument {
    fn from(value: f32) -> Self {
        Self::of(&value.to_le_bytes())
    }
}

/// The number of a format in `common.cuh`.
pub(crate) fn code(dtype: Dtype) -> usize {
    match dtype {
        Dtype::F32 => 0,
        Dtype::Bf16 => 1,
        Dtype::E4m3 => 2,
        _ => 3,
    }
}

/// A `View`: rows of numbers at an address.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Rows {
    pub(crate) start: Address,
    pub(crate) stride: usize,
    pub(crate) width: usize,
    pub(crate) dtype: Dtype,
}

impl Rows {
    pub(crate) fn dense(start: Address, dtype: Dtype, width: usize) -> Self {
        Self {
            start,
            stride: width,
            width,
            dtype,
        }
    }

    /// Whether every row is whole 16-byte words of eight numbers.
    pub(crate) fn is_aligned(&self) -> bool {
        self.start.0.is_multiple_of(16) && (self.stride | self.width).is_multiple_of(8)
    }
}

impl From<Rows> for Argument {
    fn from(rows: Rows) -> Self {
        Self::join(&arguments![
            rows.start,
            rows.stride,
            rows.width,
            code(rows.dtype),
            0usize
        ])
    }
}

/// A `Pages`.
pub(crate) fn pages(
    start: Address,
    page_bytes: usize,
    dtype: Dtype,
    block_size: usize,
) -> Argument {
    Argument::join(&arguments![
        start,
        Argument::of(&(page_bytes as u64).to_le_bytes()),
        code(dtype),
        block_size
    ])
}
