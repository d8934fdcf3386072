# Every site gets an equal random share
type: iid
