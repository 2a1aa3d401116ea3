"""What the tests in a browser share."""

MARKUP = "<img src=x onerror=alert(1)>\"'></a></script>&amp;{{ 1 }}"


def see(page, text, where="body"):
    page.locator(where, has_text=text).first.wait_for()


def press(page, name):
    """Clicks the one button of that name, and waits for the page that it leads to."""
    with page.expect_navigation():
        page.get_by_role("button", name=name).click()
