// Reads the tiles that `src/tiles.rs` writes. Each of four lanes has four of a tile's 16 rows, as the
// components of its vectors. The shader defines `code_word(index)` for the unit that it is reading.

const INTEGER = 0u; const FP4 = 1u; const IQ4 = 2u; const FP8 = 3u;
const F16 = 4u; const BF16 = 5u; const F32 = 6u;
const FLOAT = 0u; const TWO_LEVEL = 1u; const FP8_SCALE = 2u; const POWER_OF_TWO = 3u;
const NO_OFFSET = 0u; const LIKE_SCALE = 1u; const ZERO_POINT = 2u;

// A code is read as a half, so it is its value over this.
const CODE_UNIT = select(select(16777216.0, 16384.0, CODE == FP4), 256.0, CODE == FP8);

var<storage> weights: array<vec4u>;

struct Lane { tile_at: u32, index: u32 }

// weight = scale * decoded + offset.
struct Group { scale: vec4f, offset: vec4f }

fn load_word(lane: Lane, unit: u32, index: u32) -> vec4u {
  return weights[lane.tile_at + (unit * BITS + index) * 4u + lane.index];
}

// Four columns, one in each byte, of the plane whose words start at `start`.
fn plane(start: u32, bits: u32, quad: u32) -> vec4u {
  return (code_word(start + quad * bits / 8u) >> vec4u(quad * bits % 8u)) & vec4u((0xffu >> (8u - bits)) * 0x01010101u);
}

fn look_up_iq4(codes: vec4u) -> vec4u {
  let is_odd = (codes & vec4u(4u)) != vec4u();
  let low = select(vec4u(IQ4_0), vec4u(IQ4_1), is_odd);
  let high = select(vec4u(IQ4_2), vec4u(IQ4_3), is_odd);
  return (select(low, high, (codes & vec4u(8u)) != vec4u()) >> ((codes & vec4u(3u)) * 8u)) & vec4u(255u);
}

fn fp8_as_halves(codes: vec4u) -> vec4u {
  return ((codes & vec4u(0x7f007fu)) << vec4u(7u)) | ((codes & vec4u(0x800080u)) << vec4u(8u));
}

// Integers become subnormal halves as they are, which is far cheaper than converting them.
fn as_halves(codes: vec4u) -> vec4u {
  if CODE == FP4 { return ((codes & vec4u(0x70007u)) << vec4u(9u)) | ((codes & vec4u(0x80008u)) << vec4u(12u)); }
  if CODE == IQ4 { return look_up_iq4(codes) | (look_up_iq4(codes >> vec4u(16u)) << vec4u(16u)); }
  if CODE == FP8 { return fp8_as_halves(codes); }
  return codes;
}

// The floats in the low halves of the words, and those in the high ones.
fn widen(words: vec4u, float_type: u32) -> mat2x4f {
  if float_type == BF16 {
    return mat2x4f(bitcast<vec4f>(words << vec4u(16u)), bitcast<vec4f>(words & vec4u(0xffff0000u)));
  }
  let first = from_halves(words.x, words.y);
  let second = from_halves(words.z, words.w);
  return mat2x4f(vec4f(first.xz, second.xz), vec4f(first.yw, second.yw));
}

// Four of the unit's columns.
fn decode(quad: u32) -> mat4x4f {
  if CODE == F32 {
    let at = 4u * quad;
    return mat4x4f(
      bitcast<vec4f>(code_word(at)), bitcast<vec4f>(code_word(at + 1u)),
      bitcast<vec4f>(code_word(at + 2u)), bitcast<vec4f>(code_word(at + 3u)));
  }
  if CODE >= F16 {
    let first = widen(code_word(2u * quad), CODE);
    let second = widen(code_word(2u * quad + 1u), CODE);
    return mat4x4f(first[0], first[1], second[0], second[1]);
  }
  var codes = plane(0u, LOW_BITS, quad);
  if BITS > LOW_BITS { codes |= plane(LOW_BITS, BITS - LOW_BITS, quad) << vec4u(LOW_BITS); }
  let even = widen(as_halves(codes & vec4u(0xff00ffu)), F16);
  let odd = widen(as_halves((codes >> vec4u(8u)) & vec4u(0xff00ffu)), F16);
  return mat4x4f(even[0], odd[0], even[1], odd[1]);
}

fn bytes_in(lane: Lane, field: u32, index: u32) -> vec4u {
  return (vec4u(weights[lane.tile_at + field + index][lane.index]) >> vec4u(0u, 8u, 16u, 24u)) & vec4u(255u);
}

fn floats_in(lane: Lane, field: u32, index: u32, float_type: u32) -> vec4f {
  if float_type == F32 { return bitcast<vec4f>(weights[lane.tile_at + field + 4u * index + lane.index]); }
  let all = weights[lane.tile_at + field + 2u * index + lane.index / 2u];
  let pairs = widen(select(all.xyxy, all.zwzw, lane.index % 2u == 1u), float_type);
  return vec4f(pairs[0].x, pairs[1].x, pairs[0].y, pairs[1].y);
}

// That of a piece of 16 columns.
fn group_of(lane: Lane, piece: u32) -> Group {
  if CODE >= F16 { return Group(vec4f(1.0), vec4f()); }
  let group = piece / (GROUP / 16u);
  let index = select(select(group, piece / 16u, SCALE == TWO_LEVEL), 0u, SCALE == FP8_SCALE);
  var scale = vec4f(1.0);
  var offset = vec4f();
  if SCALE != POWER_OF_TWO { scale = floats_in(lane, p.scales_at, index, SCALE_TYPE); }
  if OFFSET == LIKE_SCALE { offset = floats_in(lane, p.offsets_at, index, SCALE_TYPE); }
  if SCALE != FLOAT {
    let bytes = bytes_in(lane, p.multiples_at, group);
    if SCALE == POWER_OF_TWO {
      scale = bitcast<vec4f>(bytes << vec4u(23u));
    } else if SCALE == FP8_SCALE {
      scale *= 256.0 * widen(fp8_as_halves(bytes), F16)[0];
    } else if OFFSET == NO_OFFSET {
      scale *= vec4f(bytes ^ vec4u(128u)) - 128.0;
    } else if BITS == 2u {
      scale *= vec4f(bytes & vec4u(15u));
      offset *= vec4f(bytes >> vec4u(4u));
    } else {
      scale *= vec4f(bytes);
      offset *= vec4f(bytes_in(lane, p.extras_at, group));
    }
  }
  if OFFSET == ZERO_POINT { offset = -scale * vec4f(bytes_in(lane, p.extras_at, group)); }
  if ZERO > 0u { offset = -scale * f32(ZERO); }
  return Group(scale * CODE_UNIT, offset);
}

// The weights of four columns of a unit.
fn dequantize(group: Group, quad: u32) -> mat4x4f {
  var columns = decode(quad);
  for (var i = 0u; i < 4u; i++) { // unrolled
    columns[i] = fma(columns[i], group.scale, group.offset);
  }
  return columns;
}
