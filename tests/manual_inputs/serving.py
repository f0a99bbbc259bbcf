from sample_pages import build_web_and_code


def prepare(folder):
    build_web_and_code(folder)
