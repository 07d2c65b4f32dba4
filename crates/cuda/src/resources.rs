//! The kernels and the memory that a plan needs, collected as its ops are lowered.

use volano_program::Footprint;

use crate::{compiler::Kernel, tiles::Tiles};

#[derive(Clone, Copy, Debug)]
pub(crate) struct KernelId(pub usize);

/// A place in memory that is yet to be allocated.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Address {
    pub region: usize,
    pub offset: usize,
}

impl Address {
    pub fn plus(self, bytes: usize) -> Self {
        Self { offset: self.offset + bytes, ..self }
    }
}

/// One allocation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Region {
    /// Everything that is written once, at load. It is one allocation so that none is rounded up.
    Constants(usize),
    Scratch(usize),
    /// This many bytes for each page.
    Cache(usize),
}

/// Scratch memory that ops use in turn.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Workspace {
    /// An operand made from floats.
    Operand,
    /// Sums that are on their way from one block to another.
    Partials,
    /// Counters, which every kernel leaves at zero.
    Arrivals,
    /// The result of an op's first kernel.
    Intermediate,
}

pub(crate) struct Resources {
    pub kernels: Vec<Kernel>,
    pub regions: Vec<Region>,
    pub tiles: Vec<(Address, Tiles)>,
    pub floats: Vec<(Address, Vec<f32>)>,
    workspaces: Vec<(Workspace, Address)>,
}

/// The driver rounds large allocations up to this.
const GRANULE: usize = 2 << 20;

impl Resources {
    pub fn new() -> Self {
        let regions = vec![Region::Constants(0)];
        Self {
            kernels: Vec::new(),
            regions,
            tiles: Vec::new(),
            floats: Vec::new(),
            workspaces: Vec::new(),
        }
    }

    pub fn kernel(&mut self, kernel: Kernel) -> KernelId {
        KernelId(self.kernels.iter().position(|known| *known == kernel).unwrap_or_else(|| {
            self.kernels.push(kernel);
            self.kernels.len() - 1
        }))
    }

    pub fn region(&mut self, region: Region) -> Address {
        self.regions.push(region);
        Address { region: self.regions.len() - 1, offset: 0 }
    }

    /// A workspace, grown to at least `bytes`.
    pub fn workspace(&mut self, workspace: Workspace, bytes: usize) -> Address {
        let Some(&(_, address)) = self.workspaces.iter().find(|known| known.0 == workspace) else {
            let address = self.region(Region::Scratch(bytes));
            self.workspaces.push((workspace, address));
            return address;
        };
        let region = &mut self.regions[address.region];
        *region = Region::Scratch(region.bytes(0).max(bytes));
        address
    }

    /// Constants, with zeros after them up to a multiple of 64.
    pub fn floats(&mut self, floats: &[f32]) -> Address {
        let address = self.constant(size_of_val(floats));
        self.floats.push((address, floats.to_vec()));
        address
    }

    /// Repacked weights, followed by their row factors. Tied weights are held once.
    pub fn tiles(&mut self, tiles: &Tiles) -> Address {
        if let Some((address, _)) = self.tiles.iter().find(|known| known.1.is_same(tiles)) {
            return *address;
        }
        let address = self.constant(tiles.bytes());
        self.tiles.push((address, tiles.clone()));
        address
    }

    fn constant(&mut self, bytes: usize) -> Address {
        let offset = self.regions[0].bytes(0);
        self.regions[0] = Region::Constants(offset + bytes.next_multiple_of(256));
        Address { region: 0, offset }
    }

    pub fn footprint(&self) -> Footprint {
        let mut footprint = Footprint::default();
        for region in &self.regions {
            match *region {
                Region::Constants(bytes) => footprint.weights += bytes as u64,
                Region::Scratch(bytes) => {
                    footprint.scratch += bytes.next_multiple_of(GRANULE) as u64
                }
                Region::Cache(bytes) => {
                    footprint.page += bytes as u64;
                    footprint.scratch += GRANULE as u64;
                }
            }
        }
        footprint
    }
}

impl Region {
    pub fn bytes(self, pages: usize) -> usize {
        match self {
            Self::Constants(bytes) | Self::Scratch(bytes) => bytes,
            Self::Cache(bytes) => bytes * pages,
        }
    }
}
