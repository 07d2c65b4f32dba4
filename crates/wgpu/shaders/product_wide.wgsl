// Multiplies 64 prompt tokens by 128 rows, one unit of columns at a time. The workgroup decodes both
// into its memory, and each thread then has eight rows for eight tokens.
// uses: product

const THREADS = 128u;

var<private> lane: Lane;
var<private> unit: u32;
// By column, and then by four rows.
var<workgroup> decoded: array<vec4f, 32u * 32u>;
// By four columns, and then by token.
var<workgroup> inputs: array<vec4f, 8u * 64u>;

fn code_word(index: u32) -> vec4u { return load_word(lane, unit, index); }

fn decoded_columns(at: u32) -> mat4x4f {
  return mat4x4f(decoded[at], decoded[at + 32u], decoded[at + 64u], decoded[at + 96u]);
}

fn stage_weights() {
  let octet = thread / 32u;
  let group = group_of(lane, 2u * unit + octet / 2u);
  for (var quad = 0u; quad < 2u; quad++) { // unrolled
    let columns = dequantize(group, 2u * octet + quad);
    for (var i = 0u; i < 4u; i++) { // unrolled
      decoded[(8u * octet + 4u * quad + i) * 32u + thread % 32u] = columns[i];
    }
  }
}

fn stage_inputs(start: u32) {
  let piece = thread / 64u;
  let factor = bitcast<f32>(operand[start + 5u * unit + 4u][2u * piece]);
  for (var i = 0u; i < 2u; i++) { // unrolled
    let halves = operand[start + 5u * unit + 2u * piece + i];
    let at = (4u * piece + 2u * i) * 64u + thread % 64u;
    inputs[at] = factor * from_halves(halves.x, halves.y);
    inputs[at + 64u] = factor * from_halves(halves.z, halves.w);
  }
}

fn run(block: vec3u) {
  let job = job_at(block.y, 64u);
  if job.count == 0u { return; }
  lane = Lane(job.matrix_at + min(8u * block.x + thread % 32u / 4u, (p.rows - 1u) / 16u) * p.tile_size, thread % 4u);
  let start = operand_of(job, min(thread % 64u, job.count - 1u));
  let first_token = thread / 16u * 8u;

  var sums: array<vec4f, 16>;
  for (unit = 0u; unit < p.units; unit++) {
    stage_weights();
    stage_inputs(start);
    workgroupBarrier();
    if first_token < job.count {
      for (var quad = 0u; quad < 8u; quad++) {
        let upper = decoded_columns(128u * quad + thread % 16u);
        let lower = decoded_columns(128u * quad + thread % 16u + 16u);
        for (var token = 0u; token < 8u; token++) { // unrolled
          let x = inputs[64u * quad + first_token + token];
          sums[token] = add_columns(upper, x, sums[token]);
          sums[8u + token] = add_columns(lower, x, sums[8u + token]);
        }
      }
    }
    workgroupBarrier();
  }

  // The sums leave their registers, so that one loop can finish them in the order of the output.
  for (var side = 0u; side < 2u; side++) { // unrolled
    for (var token = 0u; token < 8u; token++) { // unrolled
      decoded[(first_token + token) * 16u + thread % 16u] = sums[8u * side + token];
    }
    workgroupBarrier();
    for (var token = thread / 64u; token < job.count; token += 2u) {
      let row = thread % 64u;
      finish(job, token, 128u * block.x + 64u * side + row, decoded[16u * token + row / 4u][row % 4u]);
    }
    workgroupBarrier();
  }
}
