//! A kernel launch, described before anything is compiled or allocated.

use crate::driver::Grid;
use crate::resources::{Address, KernelId};

/// One 32-bit or 64-bit parameter, or one such field of a struct that is passed by value.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Argument {
    Word(u32),
    Planned(Address),
    Pointer(u64),
}

#[derive(Clone, Debug)]
pub(crate) struct Launch {
    pub kernel: KernelId,
    pub grid: Grid,
    arguments: Vec<Argument>,
}

/// Builds a list of [`Argument`]s from values of differing types.
macro_rules! arguments {
    ($($argument:expr),* $(,)?) => { [$($crate::launch::Argument::from($argument)),*] };
}
pub(crate) use arguments;

impl Launch {
    pub fn new(kernel: KernelId, blocks: [usize; 3], warps: usize) -> Self {
        let grid = Grid { blocks, threads: 32 * warps, shared_bytes: 0, starts_early: true };
        Self { kernel, grid, arguments: Vec::new() }
    }

    pub fn shared(mut self, bytes: usize) -> Self {
        self.grid.shared_bytes = bytes;
        self
    }

    /// Holds the kernel back until all before it have ended.
    pub fn after_everything(mut self) -> Self {
        self.grid.starts_early = false;
        self
    }

    /// Appends arguments. A struct starts with a pointer and has an even number of words.
    pub fn with(mut self, arguments: impl IntoIterator<Item = Argument>) -> Self {
        self.arguments.extend(arguments);
        self
    }

    /// The arguments as the kernel expects them.
    pub fn parameters(&self, resolve: impl Fn(Address) -> u64) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(8 * self.arguments.len());
        for argument in &self.arguments {
            let pointer = match *argument {
                Argument::Word(word) => {
                    bytes.extend(word.to_le_bytes());
                    continue;
                }
                Argument::Planned(address) => resolve(address),
                Argument::Pointer(pointer) => pointer,
            };
            bytes.resize(bytes.len().next_multiple_of(8), 0);
            bytes.extend(pointer.to_le_bytes());
        }
        bytes
    }
}

impl From<usize> for Argument {
    fn from(count: usize) -> Self {
        Self::Word(u32::try_from(count).unwrap_or(u32::MAX))
    }
}

impl From<bool> for Argument {
    fn from(flag: bool) -> Self {
        Self::Word(flag.into())
    }
}

impl From<f32> for Argument {
    fn from(number: f32) -> Self {
        Self::Word(number.to_bits())
    }
}

impl From<Address> for Argument {
    fn from(address: Address) -> Self {
        Self::Planned(address)
    }
}

impl From<Option<Address>> for Argument {
    fn from(address: Option<Address>) -> Self {
        address.map_or(Self::Pointer(0), Self::Planned)
    }
}
