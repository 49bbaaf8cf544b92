use super::{Backend, Factor, Groups, Product, Rows, SoftmaxPage};

/// Causal attention of consecutive queries, each `heads` rows, to keys whose first columns are also the values.
///
/// The queries belong to the last positions of the last page. Pages are merged in order, so no matrix of queries by
/// all positions exists, and a query's bits depend only on where the pages begin.
pub fn attend(backend: &dyn Backend, queries: &Rows, pages: &[Rows], heads: usize, scale: f32, context: &Rows) {
    let longest = pages.iter().map(|page| page.count).max().unwrap_or(0);
    let scores = backend.rows(queries.count, longest.next_multiple_of(4));
    let running = &backend.rows(queries.count, 2);
    for (index, page) in pages.iter().enumerate() {
        let scores = &scores.columns(0..page.count);
        let multiply = |x, w, y, transposed, accumulate| {
            backend.product(Product { x, w: Factor::F32(w), y, transposed, accumulate, groups: Groups::ONE });
        };
        let (values, is_first) = (page.columns(0..context.width), index == 0);
        let visible = if index + 1 < pages.len() { page.count } else { page.count + 1 - queries.count / heads };

        multiply(queries, page, scores, false, false);
        backend.softmax_page(SoftmaxPage { scores, running, context, heads, visible, is_first, scale });
        multiply(scores, &values, context, true, !is_first);
    }
}
