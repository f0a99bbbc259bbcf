from tokenmill.curate.corpus import Member, MemberSplit, find_members, open_splits

__all__ = ["Member", "MemberSplit", "find_members", "open_splits"]
