// Looks up single weights, in a buffer that may hold only some of a table's rows.
// uses: codec

var<private> table_lane: Lane;
var<private> table_unit: u32;

fn code_word(index: u32) -> vec4u { return load_word(table_lane, table_unit, index); }

fn holds(row: u32) -> bool { return row - p.first_row < p.rows; }

fn element(row: u32, column: u32) -> f32 {
  table_lane = Lane((row - p.first_row) / 16u * p.tile_size, row % 16u / 4u);
  table_unit = column / 32u;
  return dequantize(group_of(table_lane, column / 16u), column % 32u / 4u)[column % 4u][row % 4u];
}
