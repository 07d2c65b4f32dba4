// What the two products share. A job is some tokens for one matrix, which may be an expert's.
// uses: codec

var<storage> operand: array<vec4u>;
var<storage> output: array<f32>;
// For experts: each job's expert, and its start and count in the order.
var<storage> jobs: array<vec4u>;
// Each entry is a token, and the index of one of its choices among those of all tokens.
var<storage> order: array<vec2u>;
// The slot that each expert is in.
var<storage> seats: array<u32>;

const DENSE = 0u; const FROM_TOKENS = 1u; const FROM_CHOICES = 2u;

struct Job { matrix_at: u32, first: u32, count: u32 }

// It is empty if its expert is in another buffer.
fn job_at(index: u32, most: u32) -> Job {
  if p.routing == DENSE { return Job(0u, index * most, min(most, p.tokens - index * most)); }
  let job = jobs[index];
  let seat = seats[job.x] - p.first_seat;
  return Job(seat * p.seat_size, job.y, select(0u, job.z, seat < p.seat_count));
}

fn operand_of(job: Job, token: u32) -> u32 {
  var row = job.first + token;
  if p.routing != DENSE { row = order[row][p.routing - FROM_TOKENS]; }
  return row * p.units * 5u;
}

fn add_columns(columns: mat4x4f, x: vec4f, sum: vec4f) -> vec4f {
  let first_two = fma(columns[1], vec4f(x.y), fma(columns[0], vec4f(x.x), sum));
  return fma(columns[3], vec4f(x.w), fma(columns[2], vec4f(x.z), first_two));
}

fn finish(job: Job, token: u32, row: u32, sum: f32) {
  if row >= p.rows { return; }
  var value = sum;
  if p.biases_at != NONE {
    value += bitcast<f32>(weights[job.matrix_at + row / 16u * p.tile_size + p.biases_at + row % 16u / 4u][row % 4u]);
  }
  var receiver = job.first + token;
  if p.routing != DENSE { receiver = order[receiver].y; }
  let at = receiver * p.output_stride + p.first_row + row;
  if p.accumulates != 0u { value += output[at]; }
  output[at] = value;
}
