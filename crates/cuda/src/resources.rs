//! The kernels and the memory that a plan needs, collected as its ops are lowered.

use volano_program::{Capacity, Footprint};

use crate::{compiler::Kernel, courier::Errand, streamed::Streamed, tiles::Tiles};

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
    /// This many bytes for each page of one pool.
    Pages(usize),
    WindowPages(usize),
    /// This many bytes for each slot and each snapshot.
    States(usize),
    /// Pinned memory on the host, for an errand.
    Host(usize),
    /// The slots of streamed experts, whose size is known only when all layers are.
    Experts,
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
    /// The prepared chunks of a recurrent op, or a tower's keys and values.
    Chunks,
    /// An indexer's scores, and the blocks that it picks.
    Scores,
    Picks,
    /// The terms of the logits by which a result is spread over residual streams.
    Terms,
    /// Tokens' experts, each expert's count of tokens, which is left at zero, and their blocks.
    Choices,
    Counts,
    Blocks,
    /// The scores of a router that is run a layer early.
    Guesses,
    /// The values on the way through the routed experts and the shared one.
    RoutedInput,
    RoutedInner,
    RoutedOutput,
    SharedInner,
    SharedOutput,
}

pub(crate) struct Resources {
    pub kernels: Vec<Kernel>,
    pub regions: Vec<Region>,
    pub tiles: Vec<(Address, Tiles)>,
    pub floats: Vec<(Address, Vec<f32>)>,
    pub errands: Vec<Errand>,
    pub streamed: Option<Streamed>,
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
            errands: Vec::new(),
            streamed: None,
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
        self.regions[address.region].grow_to(bytes);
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
        let offset = self.regions[0].unit();
        self.regions[0].grow_to(offset + bytes.next_multiple_of(256));
        Address { region: 0, offset }
    }

    pub fn footprint(&self, slots: usize) -> Footprint {
        let mut footprint = Footprint::default();
        for region in &self.regions {
            *match region {
                Region::Constants(_) => &mut footprint.weights,
                Region::Scratch(_) => &mut footprint.scratch,
                Region::Pages(_) => &mut footprint.page,
                Region::WindowPages(_) => &mut footprint.window_page,
                Region::States(_) => &mut footprint.snapshot,
                Region::Host(_) | Region::Experts => continue,
            } += region.unit() as u64;
        }
        footprint.experts = self.streamed.as_ref().map(Streamed::footprint).unwrap_or_default();
        // One slot more holds zeros.
        footprint.scratch += footprint.experts.slot;
        footprint.scratch +=
            (self.regions.len() * GRANULE) as u64 + slots as u64 * footprint.snapshot;
        footprint
    }
}

impl Region {
    fn unit(self) -> usize {
        let (Self::Constants(bytes)
        | Self::Scratch(bytes)
        | Self::Pages(bytes)
        | Self::WindowPages(bytes)
        | Self::States(bytes)
        | Self::Host(bytes)) = self
        else {
            return 0;
        };
        bytes
    }

    fn grow_to(&mut self, least: usize) {
        if let Self::Constants(bytes) | Self::Scratch(bytes) = self {
            *bytes = least.max(*bytes);
        }
    }

    pub fn bytes(self, capacity: &Capacity) -> usize {
        self.unit().saturating_mul(match self {
            Self::Constants(_) | Self::Scratch(_) | Self::Host(_) | Self::Experts => 1,
            Self::Pages(_) => capacity.pages,
            Self::WindowPages(_) => capacity.window_pages,
            Self::States(_) => capacity.slots + capacity.snapshots,
        })
    }
}
