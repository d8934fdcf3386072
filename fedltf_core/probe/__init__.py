"""One linear probe that learns from wrong labels, at any number of sites, from sums alone.

Site s gives an image with features x the label y with probability

    P(y | x, s) = Σ_c softmax(Wᵀx + log π_s)_c · T_s[c, y]

W is shared. The class mix π_s and the transition matrix T_s stay at the site. `fit.py` asks the
sites for sums, `site.py` answers, and `noise.py` fits π_s and T_s.
"""
