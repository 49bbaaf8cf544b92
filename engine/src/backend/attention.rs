use super::{Backend, Factor, Groups, Product, Rows, SoftmaxPage};

/// Which positions a query attends to.
#[derive(Clone, Copy)]
pub enum Sight {
    All,
    /// The queries belong to the last positions of the last page, each has this many rows, and none sees a later one.
    Causal {
        heads: usize,
    },
}

/// Attention to pages of keys and their values. The pages are merged in order, so no matrix of queries by all
/// positions exists, and a query's bits depend only on where the pages begin.
pub fn attend(backend: &dyn Backend, queries: &Rows, pages: &[[Rows; 2]], sight: Sight, scale: f32, context: &Rows) {
    let longest = pages.iter().map(|[keys, _]| keys.count).max().unwrap_or(0);
    let scores = backend.rows(queries.count, longest.next_multiple_of(4));
    let running = &backend.rows(queries.count, 2);
    for (index, [keys, values]) in pages.iter().enumerate() {
        let (scores, is_first) = (&scores.columns(0..keys.count), index == 0);
        let multiply = |x, w, y, transposed, accumulate| {
            backend.product(Product { x, w: Factor::F32(w), y, transposed, accumulate, groups: Groups::ONE });
        };
        let (heads, visible) = match sight {
            Sight::Causal { heads } if index + 1 == pages.len() => (heads, keys.count + 1 - queries.count / heads),
            _ => (1, keys.count),
        };

        multiply(queries, keys, scores, false, false);
        backend.softmax_page(SoftmaxPage { scores, running, context, heads, visible, is_first, scale });
        multiply(scores, values, context, true, !is_first);
    }
}
