//! The model's Markdown as HTML for the page, with no markup of the model's own and nothing to load.

use axum::body::Body;
use axum::extract::State;
use axum::http::HeaderMap;
use pulldown_cmark::{CodeBlockKind, Event, Options, Parser, Tag, TagEnd};

use crate::error::Result;
use crate::{Shared, body};

/// Each byte may become a node of the parser's tree, and a tag.
const BYTE: usize = 100;

fn is_safe(address: &str) -> bool {
    ["http://", "https://", "mailto:"].iter().any(|scheme| address.starts_with(scheme))
}

fn render(text: &str) -> String {
    let options = Options::ENABLE_TABLES | Options::ENABLE_STRIKETHROUGH | Options::ENABLE_TASKLISTS;
    // Whether each link or image that is open is shown as a link.
    let mut links = Vec::new();
    let events = Parser::new_ext(text, options).filter_map(|event| match event {
        Event::Html(markup) | Event::InlineHtml(markup) => Some(Event::Text(markup)),
        Event::Start(Tag::HtmlBlock) => Some(Event::Start(Tag::CodeBlock(CodeBlockKind::Indented))),
        Event::End(TagEnd::HtmlBlock) => Some(Event::End(TagEnd::CodeBlock)),
        Event::Start(Tag::Link { link_type, dest_url, title, id } | Tag::Image { link_type, dest_url, title, id }) => {
            let is_link = is_safe(&dest_url);
            links.push(is_link);
            is_link.then_some(Event::Start(Tag::Link { link_type, dest_url, title, id }))
        }
        Event::End(TagEnd::Link | TagEnd::Image) => links.pop()?.then_some(Event::End(TagEnd::Link)),
        Event::SoftBreak => Some(Event::HardBreak),
        other => Some(other),
    });
    let mut html = String::new();
    pulldown_cmark::html::push_html(&mut html, events);
    html
}

/// It is sent as plain text, so no browser takes it for a page.
pub async fn handle(State(server): Shared, headers: HeaderMap, body: Body) -> Result<String> {
    let mut received = body::receive(&headers, body, server.engine.allowance()).await?;
    let rendered = move || {
        let text = received.text()?;
        received.lease.resize(BYTE * text.len())?;
        Ok(render(&text))
    };
    tokio::task::spawn_blocking(rendered).await?
}

#[cfg(test)]
mod tests {
    use super::render;

    #[test]
    fn the_models_markup_stays_text_and_loads_nothing() {
        for (text, expected) in [
            ("**a** `<b>`", "<p><strong>a</strong> <code>&lt;b&gt;</code></p>\n"),
            ("a <img src=x onerror=y>", "<p>a &lt;img src=x onerror=y&gt;</p>\n"),
            ("<script>\nx\n</script>", "<pre><code>&lt;script&gt;\nx\n&lt;/script&gt;</code></pre>\n"),
            ("![a](https://example.com/a.png)", "<p><a href=\"https://example.com/a.png\">a</a></p>\n"),
            ("[a](javascript:b) [![c](//d)](data:e)", "<p>a c</p>\n"),
            ("```\"><b>\nx", "<pre><code class=\"language-&quot;&gt;&lt;b&gt;\">x</code></pre>\n"),
        ] {
            assert_eq!(render(text), expected);
        }
    }
}
