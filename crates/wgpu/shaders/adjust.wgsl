// Scales, shifts and clamps each element.
// uses: columns

fn write(token: u32, column: u32) {
  let at = p.settings_at + 4u * column;
  let value = fma(input[token * p.input_stride + column], constants[at], constants[at + 1u]);
  let is_nan = (bitcast<u32>(value) & 0x7fffffffu) > 0x7f800000u;
  store(token, column, spoiled(clamp(value, constants[at + 2u], constants[at + 3u]), is_nan));
}
