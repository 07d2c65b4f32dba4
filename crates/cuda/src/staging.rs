//! Lays a [`Step`] out for the device: generated places, prompt places, rows, outputs, page lists.

use std::{ops::Range, sync::Arc};

use volano_program::{Capacity, Given, Input, Kind, Output as Wanted, PAGE_TOKENS, Step};

use crate::pass::Pass;
use crate::records::{NONE, Output, Place, Row};

/// The bytes that any step within `capacity` fits in.
pub(crate) fn largest_step(capacity: &Capacity) -> usize {
    let places = Pass::padded(capacity.outputs) + capacity.prompt_tokens;
    let row = size_of::<Row>() + 2 * capacity.context.div_ceil(PAGE_TOKENS) * size_of::<u32>();
    (places + 1) * size_of::<Place>()
        + capacity.slots * row
        + capacity.outputs * size_of::<Output>()
}

/// On the device, a drafter's places come after the largest step.
pub(crate) fn first_spare_place(capacity: &Capacity) -> usize {
    largest_step(capacity).div_ceil(size_of::<Place>())
}

/// Where things are in a staged step.
#[derive(Clone, Debug)]
pub(crate) struct Staged {
    /// Either may be empty.
    pub prompt: Pass,
    pub generated: Pass,
    /// The outputs of each row.
    pub rows: Vec<Range<usize>>,
    pub outputs: usize,
    /// The slot of each row that asks the device for drafts, and how many.
    pub drafted: Vec<(usize, usize)>,
    /// In bytes from the start.
    pub outputs_at: usize,
    /// Its size, in places.
    pub units: usize,
    /// The vectors that its places name, in order.
    pub stand_ins: Vec<Arc<[f32]>>,
}

impl Staged {
    /// Writes a validated step into `memory`.
    pub fn new(step: &Step, embedding_width: usize, memory: &mut [u32]) -> Self {
        let inputs =
            |kind| step.rows.iter().map(|row| &row.input).filter(move |input| input.kind() == kind);
        let tokens = |kind| inputs(kind).map(Input::positions).sum::<usize>();
        let is_disjoint = inputs(Kind::Generated).all(|input| input.positions() == 1);
        let rooms = step
            .rows
            .iter()
            .filter(|row| row.input.kind() == Kind::Generated)
            .map(|row| row.room());
        let reach = Pass::rounded_reach(rooms.max().unwrap_or(0));
        let generated =
            Pass { is_disjoint, reach, ..Pass::new(Kind::Generated, tokens(Kind::Generated)) };
        let place_count = generated.tokens + tokens(Kind::Prompt);
        let output_count = step.rows.iter().map(|row| row.input.outputs()).sum();
        let rows_at = place_count * size_of::<Place>();
        let outputs_at = rows_at + step.rows.len() * size_of::<Row>();
        let mut pages_at = (outputs_at + output_count * size_of::<Output>()) / 4;

        let (mut places, mut rows, mut outputs) =
            (vec![Place::IDLE; place_count], Vec::new(), Vec::new());
        let (mut stand_ins, mut stand_in_count) = (Vec::new(), 0);
        let (mut next_generated, mut next_prompt) = (0, generated.tokens);
        for row in &step.rows {
            let next = if row.input.kind() == Kind::Prompt {
                &mut next_prompt
            } else {
                &mut next_generated
            };
            let (first, count, wanted) = (*next, row.input.positions(), row.input.outputs());
            *next += count;
            rows.push(Row {
                first_place: first as u32,
                places: count as u32,
                first_output: outputs.len() as u32,
                outputs: wanted as u32,
            });
            let common = Place {
                pages: [pages_at, pages_at + row.pages.len()].map(|at| at as u32),
                slot: row.slot.0,
                last_start: row.room() as i32 - count as i32,
                ..Place::IDLE
            };
            for (index, place) in places[first..first + count].iter_mut().enumerate() {
                *place = place_of(&row.input, index, common);
                if index >= count - wanted {
                    place.output = outputs.len() as u32;
                    outputs.push(output_of(&row.input, index, (first + index) as u32));
                }
            }
            places[first].leads = count as u32;
            if let Input::Given(given) = &row.input {
                for embedding in &given.embeddings {
                    for place in &mut places[first + embedding.start..]
                        [..embedding.vectors.len() / embedding_width]
                    {
                        place.stand_in = stand_in_count;
                        stand_in_count += 1;
                    }
                    stand_ins.push(embedding.vectors.clone());
                }
            }
            for page in row.pages.iter().chain(&row.window_pages) {
                memory[pages_at] = page.0;
                pages_at += 1;
            }
        }
        let records = [
            bytemuck::cast_slice::<_, u32>(&places),
            bytemuck::cast_slice(&rows),
            bytemuck::cast_slice(&outputs),
        ]
        .concat();
        memory[..records.len()].copy_from_slice(&records);

        let prompt = Pass::new(Kind::Prompt, tokens(Kind::Prompt));
        Self {
            prompt: Pass { first_place: generated.tokens, rows_at, rows: rows.len(), ..prompt },
            generated,
            rows: rows
                .iter()
                .map(|row| row.first_output as usize..(row.first_output + row.outputs) as usize)
                .collect(),
            outputs: output_count,
            drafted: places
                .iter()
                .filter(|place| place.leads > 0 && place.drafted > 0)
                .map(|place| (place.slot as usize, place.drafted as usize))
                .collect(),
            outputs_at,
            units: (4 * pages_at).div_ceil(size_of::<Place>()),
            stand_ins,
        }
    }

    pub fn places(&self) -> usize {
        self.generated.tokens + self.prompt.tokens
    }
}

fn place_of(input: &Input, index: usize, common: Place) -> Place {
    match input {
        Input::Given(given) => Place {
            token: given.tokens[index],
            position: given.position as i32 + index as i32,
            ..common
        },
        Input::Fed { drafts } => {
            let token = index.checked_sub(1).map_or(0, |draft| drafts[draft]);
            Place { token, position: index as i32, fed: 1, ..common }
        }
        Input::Drafted { count } => {
            Place { position: index as i32, fed: 1, drafted: *count as u32, ..common }
        }
    }
}

fn output_of(input: &Input, index: usize, place: u32) -> Output {
    let (drafts, target) = match input {
        Input::Given(Given { output: Wanted::Score(targets), .. }) => (0, targets[index]),
        Input::Given(_) => (0, NONE),
        Input::Fed { .. } | Input::Drafted { .. } => (index as u32, NONE),
    };
    Output { place, drafts, target, unused: 0 }
}
