// The program crate's `Noise`, with 64-bit numbers as a low and a high word, and picking by it.

fn add_wide(a: vec2u, b: vec2u) -> vec2u { return vec2u(a.x + b.x, a.y + b.y + u32(a.x + b.x < a.x)); }

fn multiply_wide(a: vec2u, b: vec2u) -> vec2u {
  let middle = (a.x >> 16u) * (b.x & 0xffffu) + (((a.x & 0xffffu) * (b.x & 0xffffu)) >> 16u);
  let carried = ((a.x & 0xffffu) * (b.x >> 16u) + (middle & 0xffffu)) >> 16u;
  return vec2u(a.x * b.x, (a.x >> 16u) * (b.x >> 16u) + (middle >> 16u) + carried + a.x * b.y + a.y * b.x);
}

fn fold_wide(x: vec2u, shift: u32) -> vec2u { return x ^ vec2u((x.x >> shift) | (x.y << (32u - shift)), x.y >> shift); }

fn scramble(seed: vec2u) -> vec2u {
  var x = add_wide(seed, vec2u(0x7f4a7c15u, 0x9e3779b9u));
  x = multiply_wide(fold_wide(x, 30u), vec2u(0x1ce4e5b9u, 0xbf58476du));
  return fold_wide(multiply_wide(fold_wide(x, 27u), vec2u(0x133111ebu, 0x94d049bbu)), 31u);
}

fn noise_key(seed: vec2u, position: u32) -> vec2u { return scramble(add_wide(scramble(seed), vec2u(position, 0u))); }

fn stir(bits: u32) -> u32 {
  var x = (bits ^ (bits >> 16u)) * 0x7feb352du;
  x = (x ^ (x >> 15u)) * 0x846ca68bu;
  return x ^ (x >> 16u);
}

fn noise(key: vec2u, token: u32) -> f32 {
  let u = min((f32(stir(stir(token ^ key.x) ^ key.y)) + 0.5) * 0x1p-32f, 1.0 - 0x1p-23f);
  // Where the logarithm would lose its precision, the series has enough.
  return -log(select(-log(1.0 - u), u * fma(u, fma(u, fma(u, 0.25, 1.0 / 3.0), 0.5), 1.0), u < 0x1p-5f));
}

// A token with a number. The larger number wins, and the lower id among equals.
struct Ranked { key: u32, token: u32 }

const UNRANKED = Ranked(0u, NONE);

fn beats(a: Ranked, b: Ranked) -> bool { return a.key > b.key || (a.key == b.key && a.token < b.token); }

fn better(best: Ranked, number: f32, token: u32) -> Ranked {
  let other = Ranked(to_key(number), token);
  if beats(other, best) { return other; }
  return best;
}

// Every thread calls it.
fn best_of_all(own: Ranked) -> Ranked {
  let key = max_all(own.key);
  return Ranked(key, ~max_all(select(0u, ~own.token, own.key == key)));
}
